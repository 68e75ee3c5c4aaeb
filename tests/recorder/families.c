/*
 * Usage: families FAMILY STEPS MEMBERS SEED
 *
 * Runs MEMBERS seeded instances of one allocation pattern, each at a separate site. Prints "site onset rate" for each,
 * with an onset of -1 if it does not leak. With no arguments, lists the families.
 */
#include <math.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>

struct member {
    unsigned short seed[3];
    int line;
    double steps, onset, rate, base;
    double a, b, c; /* Random shape parameters from 0 to 1, whose meaning depends on the family. */
    double state;
    void *block, *temporary;
};

static double next_random(struct member *m)
{
    return erand48(m->seed);
}

static double interpolate(double fraction, double min, double max)
{
    return min + fraction * (max - min);
}

static double model_startup(struct member *m, double step)
{
    return 1e5 * fmin(step / interpolate(m->a, 1, 0.3 * m->steps), 1);
}

static double model_refinement(struct member *m, double step)
{
    return 3e4 *
           (1 + (step > m->a * m->steps) + 4 * (step > m->b * m->steps) + (m->c < 0.5 && step > 2 * m->c * m->steps));
}

static double model_filling_cache(struct member *m, double step)
{
    return 1e5 * fmin(step / (interpolate(m->a, 0.1, 0.9) * m->steps), 1);
}

static double model_saturating_cache(struct member *m, double step)
{
    return 1e5 * (1 - exp(-step / (interpolate(m->a, 0.03, 0.4) * m->steps)));
}

static double model_random_key_cache(struct member *m, double)
{
    double keys = interpolate(m->a, 0.05, 0.3) * m->steps;
    m->state += next_random(m) > m->state / keys;
    return 16 * m->state;
}

static double model_periodic_buffer(struct member *m, double step)
{
    double period = floor(interpolate(m->a * m->a, 5, m->steps / 2));
    double filling = m->b < 0.5 ? period : m->b * period, phase = fmod(step, period);
    return phase < filling ? 1e5 * phase / filling : 0;
}

static double model_irregular_buffer(struct member *m, double step)
{
    if (step == 0 || (m->state += 1) > m->b * m->steps) {
        m->state = 0;
        m->b = interpolate(next_random(m), 0.3, 1) * interpolate(m->a, 0.02, 0.3);
    }
    return 1e5 * m->state / m->steps;
}

static double model_noise(struct member *m, double)
{
    return 1e5 * next_random(m);
}

static double model_random_walk(struct member *m, double)
{
    m->state += next_random(m) - 0.5 - m->state / (interpolate(m->a, 0.005, 0.05) * m->steps);
    return fmax(1e5 + 200 * m->state, 0);
}

static double model_steady_leak(struct member *m, double step)
{
    return step >= m->onset ? m->rate * (step - m->onset + 1) : 0;
}

static double model_leak_after_startup(struct member *m, double step)
{
    return 1e6 * fmin(step / interpolate(m->a, 1, 0.05 * m->steps), 1) + model_steady_leak(m, step);
}

static double model_leak_directly_after_setup(struct member *m, double step)
{
    double length = interpolate(m->a, 0.01, 0.05) * m->steps;
    return 4e3 * fmin(fmax(step + 1 - m->onset + length, 0), length) + model_steady_leak(m, step);
}

static double model_leak_across_refinement(struct member *m, double step)
{
    return 1e5 * (step > m->a * m->steps) + model_steady_leak(m, step);
}

static double model_leak_beside_temporaries(struct member *m, double step)
{
    stow_release(m->temporary);
    m->temporary = stow_alloc_at(stow_host(), "temporary", (size_t)(1e6 * next_random(m)), "family.c", m->line);
    return model_steady_leak(m, step);
}

static double model_leak_with_noise(struct member *m, double step)
{
    return interpolate(m->a, 2, 30) * m->rate * next_random(m) + model_steady_leak(m, step);
}

static double model_leak_with_temporaries(struct member *m, double step)
{
    return (next_random(m) < 0.5 ? 1e6 * next_random(m) : 0) + model_steady_leak(m, step);
}

static double model_leak_with_buffer(struct member *m, double step)
{
    return 1000 * fmod(step, floor(interpolate(m->a, 5, 25))) + model_steady_leak(m, step);
}

static double model_leak_every_100_steps(struct member *m, double step)
{
    return step >= m->onset ? 100 * m->rate * (floor((step - m->onset) / 100) + 1) : 0;
}

static double model_random_leak(struct member *m, double step)
{
    m->state += step == m->onset || (step > m->onset && next_random(m) < 0.2);
    return 5 * m->rate * m->state;
}

static double model_doubling_leak(struct member *m, double step)
{
    return step >= m->onset ? m->rate * exp2(ceil(log2(step - m->onset + 1))) : 0;
}

/* The initial leak rate is 4 to 20 times `m->rate`. */
static double model_slowing_leak(struct member *m, double step)
{
    double slowdown_step = floor(interpolate(interpolate(m->b, 0.1, 0.8), m->onset, m->steps));
    return model_steady_leak(m, step) +
           floor(interpolate(m->c, 3, 20)) * model_steady_leak(m, fmin(step, slowdown_step));
}

static double model_slowing_leak_with_noise(struct member *m, double step)
{
    return interpolate(m->a, 2, 30) * m->rate * next_random(m) + model_slowing_leak(m, step);
}

static double model_leak_with_unique_labels(struct member *m, double step)
{
    if (step >= m->onset)
        stow_alloc_at(stow_host(), stow_labelf("message %.0f", step), (size_t)m->rate, "family.c", m->line);
    return -1;
}

static const struct family {
    const char *name;
    double (*bytes)(struct member *m, double step);
    int leaks;
} families[] = {
    {"start-up", model_startup, 0},
    {"refinement", model_refinement, 0},
    {"cache-that-fills", model_filling_cache, 0},
    {"cache-that-saturates", model_saturating_cache, 0},
    {"cache-of-random-keys", model_random_key_cache, 0},
    {"buffer", model_periodic_buffer, 0},
    {"uneven-buffer", model_irregular_buffer, 0},
    {"noise", model_noise, 0},
    {"random-walk", model_random_walk, 0},
    {"steady", model_steady_leak, 1},
    {"after-start-up", model_leak_after_startup, 1},
    {"directly-after-set-up", model_leak_directly_after_setup, 1},
    {"across-refinement", model_leak_across_refinement, 1},
    {"beside-temporaries", model_leak_beside_temporaries, 1},
    {"under-temporaries", model_leak_with_temporaries, 1},
    {"under-noise", model_leak_with_noise, 1},
    {"under-buffer", model_leak_with_buffer, 1},
    {"every-hundredth", model_leak_every_100_steps, 1},
    {"at-random", model_random_leak, 1},
    {"doubling", model_doubling_leak, 1},
    {"slowing", model_slowing_leak, 1},
    {"slowing-under-noise", model_slowing_leak_with_noise, 1},
    {"unique-labels", model_leak_with_unique_labels, 1},
};

static void run_family(const struct family *family, long steps, int count, unsigned short seed)
{
    struct member *members = calloc((size_t)count, sizeof *members);
    for (int i = 0; i < count; i++) {
        struct member *m = &members[i];
        *m = (struct member){{(unsigned short)(i * 7919), (unsigned short)i, seed}, i + 1, (double)steps};
        next_random(m);
        m->onset = floor(interpolate(next_random(m), 0.06, 0.58) * m->steps);
        m->rate = floor(interpolate(next_random(m), 8, 64));
        m->base = next_random(m) < 0.5 ? 0 : 5e4;
        m->a = next_random(m);
        m->b = next_random(m);
        m->c = next_random(m);
        printf("family.c:%d %.0f %.0f\n", m->line, family->leaks ? m->onset : -1, m->rate);
    }
    for (long step = 0; step < steps; step++) {
        for (struct member *m = members; m < members + count; m++) {
            double bytes = family->bytes(m, (double)step);
            if (bytes < 0)
                continue;
            stow_release(m->block);
            m->block = stow_alloc_at(stow_host(), stow_labelf("member %d", m->line), (size_t)(m->base + bytes),
                                     "family.c", m->line);
        }
        stow_step();
    }
    free(members);
}

int main(int argc, char **argv)
{
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        if (argc == 1)
            puts(families[i].name);
        else if (argc == 5 && strcmp(argv[1], families[i].name) == 0)
            run_family(&families[i], strtol(argv[2], NULL, 10), (int)strtol(argv[3], NULL, 10),
                       (unsigned short)strtol(argv[4], NULL, 10));
    }
    return 0;
}

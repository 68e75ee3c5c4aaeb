/* The solver's CUDA path on the simulated driver. Host loops substitute for the CUDA kernels. */
#include "heat.h"
#include "sim.h"
#include "support.h"

struct launch {
    enum kernel kernel;
    struct task task;
};

/* The host verifies `view` at launch. A GPU cannot, so the block may be released before the kernel runs. */
static stow_view make_device_view(stow_view view)
{
    view = stow_view_verified(view);
    view.source.usable = NULL;
    return view;
}

static void run_launch(void *argument)
{
    struct launch *launch = argument;

    launch->task.out.data = sim_translate_address(launch->task.out.data);
    launch->task.in.data = sim_translate_address(launch->task.in.data);
    host_kernels.run[launch->kernel](launch->task, 0);
    free(launch);
}

static void launch_kernel(enum kernel kernel, struct task task)
{
    struct launch *launch = malloc(sizeof *launch);

    task.out = make_device_view(task.out);
    task.in = make_device_view(task.in);
    *launch = (struct launch){kernel, task};
    sim_launch_kernel(task.stream, run_launch, launch);
}

static void launch_diffuse(struct task task, int)
{
    launch_kernel(DIFFUSE, task);
}

static void launch_refine(struct task task, int)
{
    launch_kernel(REFINE, task);
}

const struct kernels cuda_kernels = {"simulated", "cuda", {launch_diffuse, launch_refine}, NULL, true};

static size_t count_device_allocations(void)
{
    return sim_get_call_count("cuMemAlloc") + sim_get_call_count("cuMemAllocManaged") +
           sim_get_call_count("cuMemHostAlloc");
}

static const char *const spaces[] = {"cuda", "cuda-managed", "cuda-pinned"};

TEST_EACH(extra_steps_add_no_waits_or_device_allocations, spaces)
{
    stow_space *space = get_test_space(spaces[row]);
    struct options options = {.size = 16, .levels = 2, .steps = 10, .grow_from = -1};
    size_t stalls[2], calls[2];

    ck_assert_double_eq(run_solver(space, &options), run_solver(stow_host(), &options));
    for (size_t i = 0; i < COUNT(stalls); i++, options.steps *= 20) {
        assert_ok(stow_space_trim(space));
        stalls[i] = sim_get_stall_count();
        calls[i] = count_device_allocations();
        ck_assert_double_le(run_solver(space, &options), get_error_bound(options.size));
        stalls[i] = sim_get_stall_count() - stalls[i];
        calls[i] = count_device_allocations() - calls[i];
    }
    /* The longer run's readings are larger, and may need a separate chunk. */
    ck_assert_uint_le(stalls[1], stalls[0] + 2);
    ck_assert_uint_le(calls[1], calls[0] + 2);
}

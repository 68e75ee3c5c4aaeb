/*
 * Usage: test-faults [NAME]
 *
 * Makes each call in calls.c, or those that cover the export NAME, with its Nth allocation, mapping or space
 * operation failing, for every N. Each trial is a separate process.
 *
 * After a failure, every record and usage value must be unchanged, and the same call must then succeed. Only the
 * destination of a failed copy, fill or conversion may have changed. After teardown, no chunk, mapping, queue,
 * pinned range or unreachable metadata may remain. A new export fails the test until it has a row in calls.c.
 */
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>

#include "calls.h"
#include "inject.h"

enum {
    NO_FAULT_INJECTED = 3,
    MAX_FAILURE_INDEX = 500
};

static const struct space_kind {
    const char *name;
    stow_memory_type type;
    unsigned features;
} kinds[] = {
    {"waiting-device", STOW_MEMORY_DEVICE, FULL_SPACE_ASYNC},
    {"host", STOW_MEMORY_HOST, 0},
    {"managed-memory", STOW_MEMORY_MANAGED, FULL_SPACE_ASYNC},
    {"user-host", STOW_MEMORY_HOST, FULL_SPACE_RESIZABLE},
};

struct trial {
    const struct call *call;
    const struct space_kind *kind;
    long failure_index;
    bool is_persistent;
    bool on_new_thread; /* A new thread has not yet allocated its state, caches and counters. */
    stow_status status, last_error;
    bool has_message;
};

/* The state that a program can query, except for the memory that pools reserve. */
struct snapshot {
    size_t count;
    stow_record records[8];
    stow_usage label_usage[8], total_usage;
};

static void on_report(stow_status status, const char *message, void *context)
{
    if (status != STOW_ERR_NOMEM && status != STOW_ERR_BOUNDS) {
        dprintf(STDERR_FILENO, "%s\n", message);
        abort();
    }
}

static char *allocate_filled_block(stow_space *space, const char *label, size_t size)
{
    char *block = stow_alloc(space, label, size);
    CHECK(block && stow_memset(block, PATTERN, SMALL) == STOW_OK);
    return block;
}

static void set_up_scenario(const struct space_kind *kind)
{
    full_space_failure_hook = should_inject_fault;
    stow_set_error_handler(on_report, NULL);
    scenario.space =
        strcmp(kind->name, "host") == 0 ? stow_host() : create_full_space(kind->name, kind->type, kind->features);
    scenario.other_space = create_full_space("other", STOW_MEMORY_DEVICE, 0);
    scenario.small = allocate_filled_block(scenario.space, "small", SMALL);
    scenario.large = allocate_filled_block(scenario.space, "large", LARGE);
    scenario.source = allocate_filled_block(scenario.other_space, "source", SMALL);
    scenario.target = stow_calloc(scenario.space, "target", 1, SMALL);
    scenario.queue = stow_queue_create(scenario.space);
    CHECK(scenario.target && scenario.queue);
}

static void tear_down_scenario(void)
{
    char *blocks[] = {scenario.result_block, scenario.small,  scenario.large,
                      scenario.source,       scenario.target, scenario.extra_reference};
    CHECK(stow_check_all() == STOW_OK && stow_queue_destroy(scenario.queue) == STOW_OK);
    CHECK(!scenario.pinned || stow_unpin(scenario.space, scenario.pinned) == STOW_OK);
    for (size_t i = 0; i < COUNT(blocks); i++)
        CHECK(stow_release(blocks[i]) == STOW_OK);
    CHECK(stow_space_trim(scenario.space) == STOW_OK && stow_space_trim(scenario.other_space) == STOW_OK);
    CHECK(stow_space_trim(stow_host()) == STOW_OK);
    scenario = (struct scenario){0};

    stow_usage usage;
    CHECK(stow_space_usage(NULL, &usage) == STOW_OK && stow_print_records(NULL, NULL, 0) == 0);
    CHECK(usage.live_bytes == 0 && usage.live_count == 0 && usage.reserved_bytes == 0);
    CHECK(full_space_resource_count == 0 && get_host_mapped_bytes() == 0);
    CHECK(count_leaked_metadata() == 0);
}

static int record_block(const stow_record *record, void *context)
{
    struct snapshot *snapshot = context;
    CHECK(snapshot->count < COUNT(snapshot->records));
    CHECK(stow_label_usage(NULL, record->label, &snapshot->label_usage[snapshot->count]) == STOW_OK);
    snapshot->records[snapshot->count++] = *record;
    return 0;
}

static struct snapshot take_snapshot(void)
{
    struct snapshot snapshot = {0};
    CHECK(stow_foreach(NULL, record_block, &snapshot) == STOW_OK);
    CHECK(stow_space_usage(NULL, &snapshot.total_usage) == STOW_OK);
    snapshot.total_usage.reserved_bytes = 0;
    return snapshot;
}

static void *invoke_call(void *context)
{
    struct trial *trial = context;
    trial->status = trial->call->invoke();
    trial->last_error = stow_last_error();
    trial->has_message = *stow_last_message();
    return NULL;
}

static void invoke_on_trial_thread(struct trial *trial)
{
    pthread_t thread;
    scenario.bypass_macros = trial->on_new_thread;
    if (trial->on_new_thread)
        CHECK(pthread_create(&thread, NULL, invoke_call, trial) == 0 && pthread_join(thread, NULL) == 0);
    else
        invoke_call(trial);
}

static void verify_failure(const struct trial *trial, const struct snapshot *before)
{
    bool no_region = trial->status == STOW_ERR_INVALID && strstr(trial->call->exports, "region_pop");
    CHECK(trial->status == STOW_ERR_NOMEM || trial->status == STOW_ERR_BACKEND || no_region);
    CHECK(trial->last_error == trial->status && trial->has_message);
    struct snapshot after = take_snapshot();
    CHECK(memcmp(before, &after, sizeof after) == 0);
    CHECK(is_filled_with(scenario.small, SMALL, PATTERN) && is_filled_with(scenario.large, SMALL, PATTERN));
    CHECK(is_filled_with(scenario.source, SMALL, PATTERN) && stow_check_all() == STOW_OK);
}

static int run_trial(struct trial *trial)
{
    alarm(60);
    if (trial->call->set_up)
        trial->call->set_up();
    struct snapshot before = take_snapshot();
    start_fault_injection(trial->failure_index, trial->is_persistent);
    invoke_on_trial_thread(trial);
    bool injected = stop_fault_injection();
    CHECK(!injected || trial->call->scope != NO_FAILURE_POINTS);
    if (trial->status == STOW_OK) {
        CHECK(trial->last_error == STOW_OK || strstr(trial->call->exports, "view_report") ||
              strstr(trial->call->exports, "(rejected)"));
    } else {
        CHECK(injected);
        verify_failure(trial, &before);
        invoke_on_trial_thread(trial);
        CHECK(trial->status == STOW_OK);
    }
    if (trial->call->verify)
        trial->call->verify();
    tear_down_scenario();
    return injected ? 0 : NO_FAULT_INJECTED;
}

static int wait_for_child(pid_t child)
{
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

/* Returns the number of trials with an injected failure, or -1 if a trial failed. */
static long sweep_call(struct trial trial)
{
    for (trial.failure_index = 1;; trial.failure_index++) {
        pid_t child = fork();
        if (child == 0)
            _exit(run_trial(&trial));
        int outcome = wait_for_child(child);
        if (outcome == NO_FAULT_INJECTED)
            return trial.failure_index - 1;
        if (outcome == 0 && trial.failure_index < MAX_FAILURE_INDEX)
            continue;
        dprintf(STDERR_FILENO, "  in%son %s, on %s thread, with failure %s %ld\n", trial.call->exports,
                trial.kind->name, trial.on_new_thread ? "a new" : "the main", trial.is_persistent ? "from" : "only at",
                trial.failure_index);
        return -1;
    }
}

static int sweep_space(const struct space_kind *kind, const char *name)
{
    long trials = 0;
    bool is_passing = true;
    set_up_scenario(kind);
    for (const struct call *call = calls; call->exports; call++) {
        if (!strstr(call->exports, name) || (kind != kinds && call->scope != ON_EACH_SPACE))
            continue;
        for (int variant = 0; variant < 4; variant++) {
            long count =
                sweep_call((struct trial){call, kind, .is_persistent = variant & 1, .on_new_thread = variant & 2});
            is_passing &= count >= 0;
            trials += count > 0 ? count : 0;
        }
    }
    dprintf(STDOUT_FILENO, "%s: %ld trials with a failure\n", kind->name, trials);
    return is_passing && (trials > 0 || *name) ? 0 : 1;
}

/* This function takes a sycl::queue, which C cannot create. */
static const char exempt_exports[] = " stow_space_of_queue ";

static bool is_every_export_covered(void)
{
    size_t exports = 0, missing = 0;
    char name[128], pattern[sizeof name + 2];
    FILE *list = fopen(EXPORTS, "r");
    CHECK(list);
    for (; fscanf(list, "%*s %*s %127s", name) == 1; exports++) {
        const struct call *call = calls;
        snprintf(pattern, sizeof pattern, " %s ", name);
        while (call->exports && !strstr(call->exports, pattern))
            call++;
        if (call->exports || strstr(exempt_exports, pattern) || strncmp(name, "stow_", 5) != 0)
            continue;
        fprintf(stderr, "%s is exported, but has no fault injection test: add it to tests/whole/faults/calls.c\n",
                name);
        missing++;
    }
    fclose(list);
    return exports > 0 && missing == 0;
}

int main(int argc, char **argv)
{
    bool is_passing = is_every_export_covered();
    for (const struct space_kind *kind = kinds; kind < kinds + COUNT(kinds); kind++) {
        pid_t child = fork();
        if (child == 0)
            _exit(sweep_space(kind, argc > 1 ? argv[1] : ""));
        is_passing &= wait_for_child(child) == 0;
    }
    return is_passing ? EXIT_SUCCESS : EXIT_FAILURE;
}

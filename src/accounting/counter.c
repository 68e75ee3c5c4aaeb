/* Space counters and their per-thread slack, and the charging of blocks to a space and its ancestors. */
#include "accounting/accounting.h"

#include <sched.h>

#define MAX_SLACK ((int64_t)(80 * KIB))
#define MIN_SLACK ((int64_t)256)

/* A slack that rejects every change, even one of zero bytes. */
#define NO_SLACK INT64_MIN

/*
 * The error of the peak is at most the total slack plus twice one thread's slack. These values keep it within the
 * documented 2 MiB or 1%.
 */
#define BASE_TOTAL_SLACK ((int64_t)(1536 * KIB))
#define PEAK_TO_SLACK_RATIO 128

static int64_t min_int64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static int64_t max_int64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static bool has_limit(const struct space_counter *counter)
{
    return atomic_load_explicit(&counter->limit, memory_order_seq_cst) != SIZE_MAX;
}

/*
 * A thread flushes its own counter without a lock, and another thread may flush the same counter under LOCK_COUNTERS.
 * Both must call this first, or the slower one would store a stale value. Returns false if the other is flushing. The
 * marker includes the fork depth, so a child ignores one left by a thread that does not exist in it.
 */
static bool try_begin_flush(struct thread_counter *local)
{
    unsigned marker = 1 + get_fork_depth();
    return !local || atomic_exchange_explicit(&local->flush_marker, marker, memory_order_acquire) != marker;
}

static void end_flush(struct thread_counter *local)
{
    if (local)
        store_release(&local->flush_marker, 0);
}

/* Adds the unflushed part of `bytes`, the current total of `local`, to `counter`. `local` may be another thread's. */
static void flush_bytes(struct space_counter *counter, struct thread_counter *local, int64_t bytes)
{
    int64_t high_water = max_int64(load_relaxed(&local->high_water), bytes);
    int64_t flushed_bytes = load_relaxed(&local->flushed_bytes);
    store_relaxed(&local->flushed_bytes, bytes);
    store_relaxed(&local->high_water, bytes);
    int64_t before = atomic_fetch_add_explicit(&counter->bytes, bytes - flushed_bytes, memory_order_seq_cst);
    update_atomic_max(&counter->peak, before + high_water - flushed_bytes);
}

static void add_and_flush(struct space_counter *counter, struct thread_counter *local, int64_t bytes, int64_t count)
{
    if (!local) {
        add_relaxed(&counter->count, count);
        update_atomic_max(&counter->peak, add_relaxed(&counter->bytes, bytes) + bytes);
        return;
    }
    int64_t total = load_relaxed(&local->bytes) + bytes;
    store_relaxed(&local->bytes, total);
    add_single_writer(&local->count, count);
    flush_bytes(counter, local, total);
}

/* Returns the bytes that remain under the limit, ignoring unflushed changes. */
static int64_t get_remaining_budget(const struct space_counter *counter)
{
    ASSERT_LOCKED(LOCK_COUNTERS);
    int64_t limit = (int64_t)min_size(load_relaxed(&counter->limit), INT64_MAX / 2);
    return limit - load_relaxed(&counter->bytes) - counter->reserved_bytes;
}

static int64_t get_total_slack(const struct space_counter *counter)
{
    return max_int64(counter->slack, 0) * counter->thread_count;
}

static int64_t get_max_total_slack(const struct space_counter *counter)
{
    return max_int64(BASE_TOTAL_SLACK, load_relaxed(&counter->peak) / PEAK_TO_SLACK_RATIO);
}

static void set_slack(struct space_counter *counter, int64_t slack)
{
    struct thread_counter *local;
    counter->slack = slack;
    LL_FOREACH (counter->threads, local)
        store_release(&local->slack, slack);
}

/*
 * With a limit, waits for a flush by the owner of `local`, whose bytes must be counted. That cannot deadlock, because
 * the owner takes no lock while it flushes.
 */
static void flush_remote_counter(struct space_counter *counter, struct thread_counter *local)
{
    while (!try_begin_flush(local)) {
        if (!has_limit(counter))
            return;
        sched_yield();
    }
    flush_bytes(counter, local, load_relaxed(&local->bytes));
    end_flush(local);
}

/* Sets every thread's slack to NO_SLACK, and makes `counter` exact. `current` is the caller's counter, or NULL. */
static void revoke_slack(struct space_counter *counter, const struct thread_counter *current)
{
    ASSERT_LOCKED(LOCK_COUNTERS);
    bool others_had_slack = counter->slack != NO_SLACK && counter->thread_count > (current != NULL);
    set_slack(counter, NO_SLACK);
    if (others_had_slack && has_limit(counter))
        run_process_barrier();
    struct thread_counter *local;
    LL_FOREACH (counter->threads, local)
        if (load_relaxed(&local->bytes) < load_relaxed(&local->flushed_bytes))
            flush_remote_counter(counter, local);
    /* Flush increases after decreases, or the peak would add them to bytes that are already released. */
    LL_FOREACH (counter->threads, local)
        flush_remote_counter(counter, local);
}

/* Returns half of the safe maximum, so that it stays valid until the budget halves or the thread count doubles. */
static int64_t compute_thread_slack(const struct space_counter *counter)
{
    if (has_limit(counter) && !is_process_barrier_available())
        return NO_SLACK;
    int64_t max_slack =
        min_int64(get_max_total_slack(counter), get_remaining_budget(counter)) / max_int64(counter->thread_count, 1);
    return max_slack / 2 < MIN_SLACK ? NO_SLACK : min_int64(max_slack / 2, MAX_SLACK);
}

/* Revokes the slack if it no longer guarantees the limit and the peak accuracy, and raises it if much more is safe. */
static void rebalance_slack(struct space_counter *counter, const struct thread_counter *current)
{
    if (counter->slack != NO_SLACK &&
        get_total_slack(counter) > min_int64(get_max_total_slack(counter), get_remaining_budget(counter)))
        revoke_slack(counter, current);
    int64_t slack = compute_thread_slack(counter);
    if (slack > counter->slack && (slack == MAX_SLACK || slack / 2 > counter->slack))
        set_slack(counter, slack);
    store_relaxed(&counter->rebalance_threshold,
                  counter->slack == MAX_SLACK ? INT64_MAX : 2 * load_relaxed(&counter->peak));
}

void attach_thread_counter(struct space_counter *counter, struct thread_counter *local)
{
    acquire_lock(LOCK_COUNTERS);
    if (counter->thread_count++ == 0)
        counter->slack = NO_SLACK;
    store_relaxed(&local->slack, counter->slack);
    LL_PREPEND(counter->threads, local);
    rebalance_slack(counter, local);
    release_lock(LOCK_COUNTERS);
}

void set_counter_limit(struct space_counter *counter, size_t limit)
{
    acquire_lock(LOCK_COUNTERS);
    atomic_store_explicit(&counter->limit, limit, memory_order_seq_cst);
    revoke_slack(counter, NULL);
    rebalance_slack(counter, NULL);
    release_lock(LOCK_COUNTERS);
}

/* With a limit, flushes under LOCK_COUNTERS, because a reservation must not miss bytes that are being flushed. */
static void flush_and_rebalance(struct space_counter *counter, struct thread_counter *local, int64_t bytes,
                                int64_t count)
{
    bool needs_lock = has_limit(counter) || !try_begin_flush(local);
    if (!needs_lock) {
        add_and_flush(counter, local, bytes, count);
        end_flush(local);
        if (likely(load_relaxed(&counter->peak) <= load_relaxed(&counter->rebalance_threshold) && !has_limit(counter)))
            return;
    }
    acquire_lock(LOCK_COUNTERS);
    if (needs_lock)
        add_and_flush(counter, local, bytes, count);
    rebalance_slack(counter, local);
    release_lock(LOCK_COUNTERS);
}

void flush_thread_counter(struct space_counter *counter, struct thread_counter *local)
{
    if (local)
        flush_and_rebalance(counter, local, 0, 0);
}

/*
 * Updates one space, without its ancestors. `local` is the calling thread's counter, or NULL. If the space has a limit,
 * an increase must be reserved and committed instead.
 */
static void add_to_space_counter(struct space_counter *counter, struct thread_counter *local, int64_t bytes,
                                 int64_t count)
{
    if (local && bytes <= 0 && can_decrease_counter(local, -bytes))
        decrease_counter(local, -bytes, -count);
    else if (!local || bytes <= 0 || !try_increase_counter(local, bytes, count))
        flush_and_rebalance(counter, local, bytes, count);
}

/* Reserves `bytes` if the limit allows. They are not live until commit_counter_reservation(). */
static bool reserve_counter_bytes(struct space_counter *counter, struct thread_counter *local, size_t bytes)
{
    acquire_lock(LOCK_COUNTERS);
    add_and_flush(counter, local, 0, 0);
    if (get_remaining_budget(counter) - get_total_slack(counter) < (int64_t)bytes)
        revoke_slack(counter, local);
    bool fits = get_remaining_budget(counter) >= (int64_t)bytes;
    counter->reserved_bytes += fits ? (int64_t)bytes : 0;
    rebalance_slack(counter, local);
    release_lock(LOCK_COUNTERS);
    return fits;
}

static void commit_counter_reservation(struct space_counter *counter, struct thread_counter *local, size_t bytes,
                                       int64_t count)
{
    acquire_lock(LOCK_COUNTERS);
    counter->reserved_bytes -= (int64_t)bytes;
    ASSERT(counter->reserved_bytes >= 0);
    add_and_flush(counter, local, (int64_t)bytes, count);
    rebalance_slack(counter, local);
    release_lock(LOCK_COUNTERS);
}

static void cancel_counter_reservation(struct space_counter *counter, size_t bytes)
{
    acquire_lock(LOCK_COUNTERS);
    counter->reserved_bytes -= (int64_t)bytes;
    ASSERT(counter->reserved_bytes >= 0);
    release_lock(LOCK_COUNTERS);
}

void add_counter_usage(struct space_counter *counter, stow_usage *usage)
{
    const struct thread_counter *local;
    acquire_lock(LOCK_COUNTERS);
    int64_t shared = load_acquire(&counter->bytes), bytes = 0, count = load_relaxed(&counter->count);
    LL_FOREACH (counter->threads, local) {
        /* A change above twice MAX_SLACK is being flushed concurrently, and is treated as not yet made. */
        int64_t flushed_bytes = load_relaxed(&local->flushed_bytes);
        int64_t unflushed_bytes = load_relaxed(&local->bytes) - flushed_bytes;
        int64_t high_water = load_relaxed(&local->high_water) - flushed_bytes;
        bytes += -2 * MAX_SLACK <= unflushed_bytes && unflushed_bytes <= 2 * MAX_SLACK ? unflushed_bytes : 0;
        count += load_relaxed(&local->count);
        update_atomic_max(&counter->peak, shared + (high_water <= 2 * MAX_SLACK ? high_water : 0));
    }
    release_lock(LOCK_COUNTERS);
    update_atomic_max(&counter->peak, shared + bytes);
    usage->live_bytes += (size_t)max_int64(shared + bytes, 0);
    usage->live_count += (size_t)max_int64(count, 0);
    usage->peak_bytes += (size_t)max_int64(load_relaxed(&counter->peak), 0);
}

struct counted_block describe_counted_block(block_t block)
{
    const struct record *record = get_block_record(block);
    struct counted_block counted = {get_record_space(record), get_record_size(record), NULL};
    block_t enclosing_block = is_block_adopted(block) ? get_block_span(block)->adopted.enclosing_block : 0;
    if (enclosing_block)
        counted.enclosing = get_record_space(get_block_record(enclosing_block));
    return counted;
}

static int64_t get_bytes_in_space(const struct counted_block *counted, const stow_space *space)
{
    if (!counted->space)
        return 0;
    bool is_counted = is_within_space(counted->space, space) && !is_within_space(counted->enclosing, space);
    return is_counted ? (int64_t)counted->bytes : 0;
}

static int64_t get_growth_in_space(const struct charge *charge, const stow_space *space)
{
    return get_bytes_in_space(&charge->after, space) - get_bytes_in_space(&charge->before, space);
}

static _Atomic bool are_peak_events_enabled;

void enable_peak_events(bool is_enabled)
{
    store_relaxed(&are_peak_events_enabled, is_enabled);
}

/* Runs just before a block is removed, because that is when a peak ends and its holders must be recorded. */
static void raise_peak_events(const struct charge *charge)
{
    if (likely(!load_relaxed(&are_peak_events_enabled)))
        return;
    for (const stow_space *space = charge->before.space; space; space = space->parent)
        if (load_relaxed(&space->counter.bytes) > load_relaxed(&space->counter.peak_event_threshold))
            raise_event(&(struct event){.kind = EVENT_PEAK, .action = "peak", .space = space});
}

const stow_space *reserve_charge(struct thread_heap *heap, struct charge *charge)
{
    raise_peak_events(charge);
    unsigned bit = 1;
    for (stow_space *space = charge->after.space; space; space = space->parent, bit <<= 1) {
        if (likely(load_relaxed(&space->counter.limit) == SIZE_MAX) || get_growth_in_space(charge, space) <= 0)
            continue;
        if (!reserve_counter_bytes(&space->counter, get_thread_counter(heap, space),
                                   (size_t)get_growth_in_space(charge, space))) {
            cancel_charge(charge);
            return space;
        }
        charge->reserved_mask |= bit;
    }
    return NULL;
}

void cancel_charge(const struct charge *charge)
{
    unsigned bit = 1;
    for (stow_space *space = charge->after.space; space; space = space->parent, bit <<= 1)
        if (charge->reserved_mask & bit)
            cancel_counter_reservation(&space->counter, (size_t)get_growth_in_space(charge, space));
}

/* Counts a simple allocation or release in the thread's counters. Returns false if that would exceed the slack. */
static bool try_commit_locally(struct thread_heap *heap, const struct charge *charge)
{
    const struct counted_block *block = charge->after.space ? &charge->after : &charge->before;
    int64_t sign = charge->after.space ? 1 : -1;
    struct thread_counter *local = heap && block->space ? find_thread_counter(heap, block->space) : NULL;
    return local && !charge->reserved_mask && !block->enclosing && !(charge->after.space && charge->before.space) &&
           try_charge_thread(local, sign * (int64_t)block->bytes, sign);
}

void commit_charge(struct thread_heap *heap, const struct charge *charge)
{
    if (try_commit_locally(heap, charge))
        return;
    if (!charge->after.space)
        raise_peak_events(charge);
    unsigned bit = 1;
    for (stow_space *space = charge->after.space; space; space = space->parent, bit <<= 1) {
        struct thread_counter *local = get_thread_counter(heap, space);
        int64_t count = !is_within_space(charge->before.space, space);
        if (charge->reserved_mask & bit)
            commit_counter_reservation(&space->counter, local, (size_t)get_growth_in_space(charge, space), count);
        else
            add_to_space_counter(&space->counter, local, get_growth_in_space(charge, space), count);
    }
    for (stow_space *space = charge->before.space; space && !is_within_space(charge->after.space, space);
         space = space->parent)
        add_to_space_counter(&space->counter, get_thread_counter(heap, space),
                             -get_bytes_in_space(&charge->before, space), -1);
}

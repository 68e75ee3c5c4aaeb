/* Verification of the headers and guards of live blocks, and of the consistency of the library's counters. */
#include <stowage/leaks.h>

#include "base/interceptor.h"
#include "block/block.h"
#include "debug/debug.h"

/* The result of checking one block, saved until it is safe to call the user's error handler. */
struct check_result {
    bool needs_report, is_readable;
    struct guard_inspection inspection;
    struct failure failure;
    stow_record description;
    struct allocation_group *retained_group;
};

/* Returns true if `found` is intact. Otherwise fills in `*result`, and ends the caller's record update. */
static bool inspect_block(const struct found_block *found, struct check_result *result)
{
    result->is_readable = inspect_guards(found->block, &result->inspection, &result->failure);
    result->needs_report = !result->is_readable || result->inspection.is_corrupt;
    if (likely(!result->needs_report))
        return true;
    result->retained_group = describe_and_retain_live(found->block, found->state, &result->description);
    end_record_update(get_block_record(found->block));
    return false;
}

static stow_status report_check_result(const struct check_result *result, const void *data, const char *action,
                                       struct location site)
{
    stow_status status;
    if (!result->retained_group)
        status = report_invalid_pointer(data, action, site);
    else if (result->is_readable)
        status = raise_guard_corruption(&result->inspection, &result->description, action, site);
    else
        status = set_last_error(result->failure.status, "%s of \"%.200s\" failed: %s", action,
                                result->description.label, result->failure.cause);
    release_allocation_group(result->retained_group);
    return status;
}

stow_status verify_block_during_update(const struct found_block *found, const char *action, struct location site)
{
    struct check_result result;
    return inspect_block(found, &result) ? STOW_OK : report_check_result(&result, found->data, action, site);
}

/* Checks `found`, and stores its reference count, less `borrowed_count`, in its header. Faults go to `*result`. */
static stow_status check_and_refresh_header(const struct found_block *found, uint32_t borrowed_count,
                                            struct check_result *result)
{
    struct record *record = get_block_record(found->block);
    if (is_block_adopted(found->block) || !try_begin_record_update(record))
        return STOW_OK;
    uint32_t refs = get_ref_count(load_acquire(&record->state)) - borrowed_count;
    if (!inspect_block(found, result))
        return STOW_OK;

    struct failure *failure = &result->failure;
    stow_status status = STOW_OK;
    const char *label = load_acquire(&load_acquire(&record->group)->label);
    if (!get_block_pool(found->block)->is_keyed)
        set_header_refs(found->data, refs);
    else if (result->inspection.refs != refs && !rewrite_block_header(found->block, label, refs, failure))
        status = set_last_error(failure->status, "check of \"%.200s\" failed: %s", label, failure->cause);
    end_record_update(record);
    return status;
}

static stow_status check_block_at(const void *ptr, struct location site)
{
    struct found_block found;
    struct check_result result;
    result.needs_report = false;
    stow_status status = find_block_by_start(ptr, "check", site, &found);
    if (status == STOW_OK)
        status = check_and_refresh_header(&found, 0, &result);
    return result.needs_report ? report_check_result(&result, ptr, "check", site) : status;
}

stow_status stow_check_at(const void *ptr, const char *file, int line)
{
    return check_block_at(ptr, LOCATION(file, line));
}

stow_status(stow_check)(const void *ptr)
{
    return check_block_at(ptr, CALLER_LOCATION);
}

static struct check_reference_counters reference_counters[256];

struct check_reference_counters *get_check_reference_counters(block_t block)
{
    return &reference_counters[mix_hash(0, block) % COUNT_OF(reference_counters)];
}

void reset_block_checks_after_fork(void)
{
    for (size_t i = 0; i < COUNT_OF(reference_counters); i++)
        if (load_relaxed(&reference_counters[i].released_count) != load_relaxed(&reference_counters[i].acquired_count))
            store_relaxed(&reference_counters[i].released_count, load_relaxed(&reference_counters[i].acquired_count));
}

/* Retains `block` during the check, so that another thread cannot free it. */
static stow_status retain_and_check_block(block_t block, stow_mark id_limit, struct check_result *result,
                                          struct location site)
{
    struct record *record = get_block_record(block);
    struct found_block found = {.block = block, .state = load_acquire(&record->state)};
    if (!try_retain_record(record, &found.state))
        return STOW_OK;
    found.data = get_block_data(block);
    stow_status status = STOW_OK;
    if (get_record_id(record, found.state) < id_limit && backend_is_available(&get_block_pool(block)->backend, NULL))
        status = check_and_refresh_header(&found, 1, result);
    stow_status drop_status = drop_block_reference(&found, site);
    return status != STOW_OK ? status : drop_status;
}

static stow_status check_block_if_live(block_t block, stow_mark id_limit, const char *action, struct location site)
{
    struct record *record = get_block_record(block);
    if (get_ref_count(load_relaxed(&record->state)) == 0)
        return STOW_OK;
    struct check_result result;
    result.needs_report = false;
    add_release(&get_check_reference_counters(block)->acquired_count, 1);
    stow_status status = retain_and_check_block(block, id_limit, &result, site);
    add_release(&get_check_reference_counters(block)->released_count, 1);
    /* Report after updating the counters, because the error handler may exit by longjmp or an exception. */
    return result.needs_report ? report_check_result(&result, get_block_data(block), action, site) : status;
}

stow_status check_pool_blocks(const struct pool *pool, uint64_t id_limit, const char *action, struct location site)
{
    stow_status first_error = STOW_OK;
    struct span_position position = {};
    for (const struct span *span; (span = find_next_span(&position));) {
        if (pool && load_relaxed(&span->pool) != pool)
            continue;
        for (size_t index = 0; span->size_class != CLASS_ADOPTED && index < span->block_count; index++) {
            stow_status status = check_block_if_live(make_block(span, index), id_limit, action, site);
            first_error = first_error != STOW_OK ? first_error : status;
        }
    }
    stow_status status = check_quarantines(pool, action, site);
    return first_error != STOW_OK ? first_error : status;
}

stow_status stow_check_all_at(const char *file, int line)
{
    return check_pool_blocks(NULL, stow_mark_now(), "check", LOCATION(file, line));
}

stow_status(stow_check_all)(void)
{
    return check_pool_blocks(NULL, stow_mark_now(), "check", CALLER_LOCATION);
}

#ifdef STOWAGE_ASSERTS

static void validate_allocation_group(const struct allocation_group *group)
{
    const struct allocation_group *listed;
    DL_FOREACH (get_shared_string_entry(load_relaxed(&group->label))->groups, listed)
        if (listed == group)
            break;
    ASSERT(listed && group->owner && group->pending_uses == 0);
    ASSERT(!group->fast_owner || group->fast_owner == group->owner);
    ASSERT(get_shared_string_entry(load_relaxed(&group->region))->ref_count > 0);
}

static void validate_record(block_t block, stow_usage *sum)
{
    const struct record *record = get_block_record(block);
    if (get_ref_count(load_acquire(&record->state)) == 0)
        return;
    struct found_block found;
    ASSERT(load_relaxed(&record->group)->owner);
    ASSERT(get_record_space(record)->pool == get_block_pool(block));
    ASSERT(find_live_block(get_block_data(block), &found) && found.block == block);
    ASSERT(is_block_adopted(block) || (uintptr_t)found.data % get_record_alignment(record) == 0);
    ASSERT(is_block_adopted(block) || found.size + GUARD_SIZE <= get_block_footprint(block));
    sum->live_count++;
    sum->live_bytes += get_record_size(record);
}

/* For tests: aborts unless records, groups and counters agree. Requires no concurrent call and no interceptor. */
PRIVATE_API void stowage_private_validate_records(void)
{
    stow_usage in_records = {0}, in_groups = {0}, in_counters;
    struct span_position position = {};
    for (const struct span *span; (span = find_next_span(&position));)
        for (size_t index = 0; index < span->block_count; index++)
            validate_record(make_block(span, index), &in_records);

    acquire_lock(LOCK_GROUPS);
    for (const struct allocation_group *group = NULL; (group = get_next_group(group));) {
        validate_allocation_group(group);
        add_group_usage(group, &in_groups);
    }
    release_lock(LOCK_GROUPS);

    stow_space_usage(NULL, &in_counters);
    ASSERT(in_groups.live_count == in_records.live_count);
    ASSERT(in_groups.live_bytes == in_records.live_bytes);
    ASSERT(in_counters.live_count == in_records.live_count);
    /* The counters are lower if adopted ranges are nested in other blocks, because those bytes count once. */
    ASSERT(in_counters.live_bytes <= in_records.live_bytes);
}

#endif

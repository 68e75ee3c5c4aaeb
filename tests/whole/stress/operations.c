/* The operations of the stress test. Each receives one of the worker's live blocks. */
#include <fcntl.h>
#include <stowage/scratch.h>
#include <stowage/view.h>
#include <string.h>
#include <sys/wait.h>

#include "model.h"

/* Addresses within recent blocks. Accesses are relaxed, so that only Stowage provides synchronization. */
static _Atomic(char *) published_addresses[64];

static size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static size_t pick_size(struct worker *worker)
{
    uint64_t kind = pick_random_below(worker, 1000);
    return pick_random_below(worker, kind < 10    ? 1
                                     : kind < 850 ? 300
                                     : kind < 990 ? 9000
                                     : kind < 998 ? 200000
                                                  : 1500000);
}

static unsigned pick_label(struct worker *worker)
{
    return (unsigned)pick_random_below(worker, pick_random_below(worker, 4) ? 8 : LABEL_COUNT);
}

static unsigned pick_space(struct worker *worker)
{
    return pick_random_below(worker, 2) ? HOST : (unsigned)pick_random_below(worker, SPACE_COUNT);
}

static void fill_with_random_byte(struct worker *worker, struct block *block, size_t length)
{
    block->byte = (unsigned char)pick_random_below(worker, 256);
    block->filled_size = length;
    CHECK(stow_memset(block->data, block->byte, length) == STOW_OK);
}

/* An allocation may fail only in the space that has a limit. */
static void set_expected_failure(unsigned space)
{
    expected_report = space == LIMITED ? STOW_ERR_NOMEM : STOW_OK;
}

/* Verifies a newly allocated `block` and records its id. Returns false if the allocation failed. */
static bool register_new_block(struct worker *worker, struct block *block)
{
    expected_report = STOW_OK;
    if (!block->data) {
        CHECK(block->space == LIMITED && stow_last_error() == STOW_ERR_NOMEM);
        return false;
    }
    stow_record record;
    CHECK(stow_lookup(block->data, &record) && record.id != block->id);
    CHECK(strlen(record.region) == (worker->region_depth ? 2 * worker->region_depth - 1 : 0));
    CHECK(stow_is_aligned(block->data, block->alignment));
    block->id = record.id;
    block->refs = 1;
    verify_record(block);
    atomic_store_explicit(&published_addresses[pick_random_below(worker, COUNT(published_addresses))],
                          block->data + block->size / 3, memory_order_relaxed);
    return true;
}

static void replace_block(struct worker *worker, struct block *block)
{
    if (block->data)
        verify_bytes(block);
    release_all_references(block);
    *block = (struct block){
        .size = pick_size(worker), .label = pick_label(worker), .space = pick_space(worker), .alignment = 64};
    stow_space *space = spaces[block->space];
    const char *label = format_label(block->label);
    uint64_t variant = pick_random_below(worker, 16);
    set_expected_failure(block->space);
    if (variant == 0) {
        block->alignment = (size_t)1 << pick_random_below(worker, pick_random_below(worker, 50) ? 13 : 22);
        block->data = stow_aligned_alloc(space, label, block->alignment, block->size);
    } else if (variant == 1) {
        block->data = stow_calloc(space, label, 1, block->filled_size = block->size);
    } else if (variant == 2) {
        block->data = STOW_NEW(space, stow_labelf("%s", label), char, block->size);
    } else {
        block->data = variant == 3 ? (stow_alloc)(space, label, block->size) : stow_alloc(space, label, block->size);
    }
    if (!register_new_block(worker, block))
        return;
    verify_bytes(block);
    fill_with_random_byte(worker, block, min_size(block->size, 512));
}

static void reallocate_block(struct worker *worker, struct block *block)
{
    struct block next = *block;
    bool changes_space = pick_random_below(worker, 3) == 0;
    next.size = pick_size(worker);
    next.filled_size = min_size(block->filled_size, next.size);
    next.flags &= STOW_RECORD_KEPT;
    next.space = changes_space ? pick_space(worker) : block->space;
    next.label = changes_space ? pick_label(worker) : block->label;
    set_expected_failure(next.space);
    next.data = changes_space ? stow_realloc_in(spaces[next.space], format_label(next.label), block->data, next.size)
                              : stow_realloc(block->data, next.size);
    bool succeeded = register_new_block(worker, &next);
    block->refs -= succeeded;
    if (block->refs > 0) {
        verify_record(block);
        verify_bytes(block);
    }
    if (succeeded) {
        release_all_references(block);
        *block = next;
        verify_bytes(block);
    }
}

static void retain_block(struct worker *worker, struct block *block)
{
    CHECK(stow_retain(block->data) == block->data);
    block->refs++;
}

static void release_block(struct worker *worker, struct block *block)
{
    stow_free(block->data);
    if (--block->refs == 0)
        block->data = NULL;
}

static void exchange_block(struct worker *worker, struct block *block)
{
    struct exchange_slot *exchange_slot = &exchange_slots[pick_random_below(worker, EXCHANGE_SLOT_COUNT)];
    pthread_mutex_lock(&exchange_slot->lock);
    struct block taken = exchange_slot->block;
    exchange_slot->block = *block;
    pthread_mutex_unlock(&exchange_slot->lock);
    *block = taken;
}

static void look_up_block(struct worker *worker, struct block *block)
{
    verify_record(block);
    CHECK(stow_memory_type_of(block->data) == stow_space_type(spaces[block->space]));
}

/* Races with release, reallocation and relabeling by the block's owner. */
static void look_up_published_address(struct worker *worker, struct block *unused)
{
    char *ptr = atomic_load_explicit(&published_addresses[pick_random_below(worker, COUNT(published_addresses))],
                                     memory_order_relaxed);
    stow_record record;
    if (stow_lookup(ptr, &record))
        CHECK(record.refs > 0 && (size_t)(ptr - (char *)record.data) <= record.size);
    if (!stow_lookup_retain(ptr, &record))
        return;
    CHECK(record.refs > 0 && (size_t)(ptr - (char *)record.data) <= record.size);
    CHECK(stow_check(record.data) == STOW_OK);
    CHECK(stow_release(record.data) == STOW_OK);
}

static void relabel_block(struct worker *worker, struct block *block)
{
    block->label = pick_label(worker);
    CHECK(stow_relabel(block->data, format_label(block->label)) == STOW_OK);
}

static void keep_block(struct worker *worker, struct block *block)
{
    CHECK(stow_keep(block->data) == STOW_OK);
    block->flags |= STOW_RECORD_KEPT;
}

static void fill_block(struct worker *worker, struct block *block)
{
    fill_with_random_byte(worker, block, block->size);
    CHECK(stow_check(block->data) == STOW_OK);
}

static void copy_block(struct worker *worker, struct block *block)
{
    const struct block *from = &worker->blocks[pick_random_below(worker, SLOT_COUNT)];
    if (!from->data)
        return;
    size_t length = min_size(from->filled_size, block->size);
    uint64_t variant = pick_random_below(worker, 4);
    if (variant == 0) {
        CHECK(stow_copy_async(worker->queue, block->data, from->data, length) == STOW_OK);
        CHECK(stow_queue_wait(worker->queue) == STOW_OK);
    } else {
        CHECK(stow_copy(block->data, from->data, length) == STOW_OK);
    }
    block->filled_size = length;
    block->byte = from->byte;
    verify_bytes(block);
}

/* Leaves the last reference to `block` with the queue. */
static void release_during_async_copy(struct worker *worker, struct block *block)
{
    static const char zeros[64];
    CHECK(stow_copy_async(worker->queue, block->data, zeros, min_size(block->size, sizeof zeros)) == STOW_OK);
    release_all_references(block);
}

static void convert_elements(struct worker *worker, struct block *block)
{
    int64_t wide[16];
    size_t count = min_size(block->filled_size / 4, COUNT(wide));
    CHECK(stow_convert(wide, STOW_I64, block->data, STOW_U32, count) == STOW_OK);
    CHECK(count == 0 || wide[count - 1] == 0x01010101LL * block->byte);
    CHECK(stow_convert(block->data, STOW_U32, wide, STOW_I64, count) == STOW_OK);
}

static void advise_and_pin_block(struct worker *worker, struct block *block)
{
    stow_space *device = spaces[ASYNC_DEVICE];
    CHECK(stow_prefetch(worker->queue, block->data, block->size, device) == STOW_OK);
    CHECK(stow_advise(block->data, block->size, STOW_ADVISE_PREFER, device) == STOW_OK);
    if (block->space > USER_HOST || block->size == 0)
        return;
    CHECK(stow_pin(device, block->data, block->size) == STOW_OK);
    CHECK(stow_memory_type_of(block->data) == STOW_MEMORY_PINNED);
    CHECK(stow_unpin(device, block->data) == STOW_OK);
}

static void free_adopted(void *ptr, void *context)
{
    free(ptr);
    atomic_fetch_sub_explicit(&live_adoption_count, 1, memory_order_relaxed);
}

static void adopt_malloc_block(struct worker *worker, struct block *block)
{
    release_all_references(block);
    *block = (struct block){.size = pick_random_below(worker, 500),
                            .alignment = 1,
                            .label = pick_label(worker),
                            .flags = STOW_RECORD_ADOPTED};
    block->data = malloc(block->size + 1);
    atomic_fetch_add_explicit(&live_adoption_count, 1, memory_order_relaxed);
    CHECK(stow_adopt(spaces[HOST], format_label(block->label), block->data, block->size, free_adopted, NULL) ==
          STOW_OK);
    register_new_block(worker, block);
    fill_with_random_byte(worker, block, block->size);
}

static void adopt_subrange(struct worker *worker, struct block *unused)
{
    stow_space *space = spaces[pick_random_below(worker, 2) ? HOST : DEVICE];
    char *outer = stow_alloc(space, "cell pool", 400);
    stow_record record;
    CHECK(outer && stow_adopt(space, "cell part", outer + 64, 100, NULL, NULL) == STOW_OK);
    CHECK(stow_release(outer) == STOW_OK);
    CHECK(stow_lookup(outer + 163, &record) && record.data == outer + 64);
    CHECK(stow_lookup(outer + 164, &record) && record.data == outer);
    CHECK(stow_release(outer + 64) == STOW_OK);
}

static void trigger_misuse_reports(struct worker *worker, struct block *block)
{
    if (block->size < 2)
        return;
    expected_report = STOW_ERR_INTERIOR;
    CHECK(stow_release(block->data + 1) == STOW_ERR_INTERIOR);
    expected_report = STOW_ERR_BOUNDS;
    CHECK(stow_memset(block->data + 1, 0, block->size) == STOW_ERR_BOUNDS);
    stow_view view = STOW_VIEW(char, block->data, block->size);
    /* Debug mode rejects host access to a device view even if the index is in bounds. */
    if (getenv("STOWAGE_DEBUG") && stow_memory_type_of(block->data) == STOW_MEMORY_DEVICE)
        CHECK(&STOW_AT(char, view, 1) != block->data + 1 &&
              strstr(stow_last_message(), "host access to a device's view"));
    else
        CHECK(&STOW_AT(char, view, 1) == block->data + 1);
    STOW_AT(char, view, block->size) = 1;
    CHECK(stow_last_error() == STOW_ERR_BOUNDS && strstr(stow_last_message(), "\"cell "));
    expected_report = STOW_OK;
}

static void change_region(struct worker *worker, struct block *unused)
{
    if (pick_random_below(worker, 3) < worker->region_depth) {
        stow_region_pop();
        worker->region_depth--;
    } else {
        stow_region_push(pick_random_below(worker, 2) ? "a" : "b");
        worker->region_depth++;
    }
}

static void query_space(struct worker *worker, struct block *block)
{
    stow_space *space = spaces[block->space];
    stow_usage usage;
    CHECK(stow_space_get(stow_space_name(space)) == space);
    CHECK(stow_space_child(spaces[CHILD], "limited") == spaces[LIMITED]);
    CHECK(stow_space_usage(space, &usage) == STOW_OK && usage.reserved_bytes < (size_t)1 << 40);
    CHECK(stow_label_usage(space, format_label(block->label), &usage) == STOW_OK);
    CHECK(usage.live_count > 0);
    CHECK(stow_intern("cell interned") == stow_intern(stow_labelf("cell %s", "interned")));
    stow_scratch_plan(space);
}

static void use_raw_bytes(struct worker *worker, struct block *unused)
{
    stow_space *space = spaces[pick_random_below(worker, SPACE_COUNT)];
    void *raw = stow_space_allocate(space, 5000);
    CHECK(raw && stow_memset(raw, 1, 5000) == STOW_OK && !stow_lookup(raw, NULL));
    stow_space_deallocate(space, raw, 5000);
}

static void change_limit(struct worker *worker, struct block *block)
{
    size_t limit = block->space == LIMITED ? SPACE_LIMIT : pick_random_below(worker, 3) ? SIZE_MAX : (size_t)1 << 40;
    CHECK(stow_space_set_limit(spaces[block->space], limit) == STOW_OK);
}

static void end_step(struct worker *worker, struct block *unused)
{
    stow_step();
}

static void trim_space(struct worker *worker, struct block *block)
{
    CHECK(stow_space_trim(spaces[block->space]) == STOW_OK);
}

static int count_matching_id(const stow_record *record, void *context)
{
    struct block *expected = context;
    CHECK(record->refs > 0 && strncmp(record->label, "cell ", 5) == 0 && record->site[0]);
    expected->refs += record->id == expected->id;
    return 0;
}

static void list_blocks(struct worker *worker, struct block *block)
{
    struct block expected = {.id = block->id};
    CHECK(stow_foreach(spaces[block->space], count_matching_id, &expected) == STOW_OK && expected.refs == 1);
    CHECK(stow_mark_now() > block->id);
    int fd = open("/dev/null", O_WRONLY);
    if (pick_random_below(worker, 2))
        CHECK(stow_print_records_fd(fd, NULL, (int)pick_random_below(worker, 2)) > 0);
    else
        CHECK(stow_leaks_since_fd(block->id, fd) > 0 || (block->flags & STOW_RECORD_KEPT));
    close(fd);
}

static void check_all_guards(struct worker *worker, struct block *unused)
{
    CHECK(stow_check_all() == STOW_OK);
}

static void write_dump(struct worker *worker, struct block *unused)
{
    CHECK(stow_dump(dump_path) == STOW_OK);
}

/* Avoids malloc(), because a sanitizer's allocator may have been locked at the fork. */
static void run_in_forked_child(struct worker *worker)
{
    alarm(100);
    CHECK(stow_leaks_since(0, NULL) == 0);
    void *child_block = stow_alloc(spaces[HOST], "cell of the child", 100);
    CHECK(child_block && stow_leaks_since(0, NULL) == 1);
    for (struct block *block = worker->blocks; block < worker->blocks + SLOT_COUNT; block++) {
        if (!block->data || block->space > CHILD || (block->flags & STOW_RECORD_ADOPTED))
            continue;
        verify_bytes(block);
        relabel_block(worker, block);
        replace_block(worker, block);
    }
    CHECK(stow_space_trim(spaces[HOST]) == STOW_OK);
}

static void fork_child(struct worker *worker, struct block *unused)
{
    int status = -1;
    pid_t child = fork();
    if (child == 0) {
        run_in_forked_child(worker);
        _exit(0);
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

#define OPERATION(name, weight) {#name, name, weight}

/* The first operation is also used to fill an empty slot. */
const struct operation operations[] = {OPERATION(replace_block, 30000),
                                       OPERATION(reallocate_block, 8000),
                                       OPERATION(retain_block, 8000),
                                       OPERATION(release_block, 10000),
                                       OPERATION(exchange_block, 8000),
                                       OPERATION(look_up_block, 8000),
                                       OPERATION(look_up_published_address, 10000),
                                       OPERATION(relabel_block, 2000),
                                       OPERATION(keep_block, 500),
                                       OPERATION(fill_block, 2000),
                                       OPERATION(copy_block, 4000),
                                       OPERATION(release_during_async_copy, 1000),
                                       OPERATION(convert_elements, 1000),
                                       OPERATION(advise_and_pin_block, 1000),
                                       OPERATION(adopt_malloc_block, 1000),
                                       OPERATION(adopt_subrange, 500),
                                       OPERATION(trigger_misuse_reports, 200),
                                       OPERATION(change_region, 500),
                                       OPERATION(query_space, 500),
                                       OPERATION(use_raw_bytes, 50),
                                       OPERATION(change_limit, 50),
                                       OPERATION(end_step, 50),
                                       OPERATION(trim_space, 10),
                                       OPERATION(list_blocks, 10),
                                       OPERATION(check_all_guards, 5),
                                       OPERATION(write_dump, 2),
                                       OPERATION(fork_child, 2),
                                       {0}};
static_assert(COUNT(operations) <= MAX_OPERATIONS, "worker.completed needs an element for each operation");

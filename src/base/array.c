/* The growable array and the sparse array. */
#include "base/base.h"

#include <stowage/align.h>
#include <sys/mman.h>

static bool resize_array_storage(struct array *array, size_t capacity)
{
    void *items = allocate_metadata(capacity * array->item_size);
    if (!items)
        return false;
    if (array->items)
        memcpy(items, array->items, array->count * array->item_size);
    if (!array->has_concurrent_readers)
        free_metadata(array->items, array->capacity * array->item_size);
    /* Publish `items` first: a concurrent reader checks its index against `capacity`, and then loads `items`. */
    __atomic_store_n(&array->items, items, __ATOMIC_RELEASE);
    __atomic_store_n(&array->capacity, capacity, __ATOMIC_RELEASE);
    return true;
}

bool reserve_array(struct array *array, size_t capacity)
{
    if (capacity <= array->capacity)
        return true;
    array->has_failed = array->has_failed || !resize_array_storage(array, capacity);
    return !array->has_failed;
}

void *get_or_extend_array(struct array *array, size_t index, size_t item_size)
{
    array->item_size = item_size;
    if (unlikely(index >= array->capacity) && !resize_array_storage(array, 2 * index + 8))
        return nullptr;
    array->count = max_size(array->count, index + 1);
    return get_array_item(array, index);
}

void destroy_array(struct array *array)
{
    free_metadata(array->items, array->capacity * array->item_size);
    *array = (struct array){.item_size = array->item_size};
}

#define LEAF_SIZE (SPARSE_LEAF_WORDS * sizeof(uint64_t))
#define NODE_SIZE (SPARSE_FAN_OUT * sizeof(void *))

/* Adjacent leaves merge into one mapping, in which writing a single word could otherwise allocate a huge page. */
static void disable_huge_pages(void *leaf)
{
    PRESERVE_ERRNO();
    (void)madvise(leaf, LEAF_SIZE, MADV_NOHUGEPAGE);
}

static void *get_or_create_child(_Atomic(void *) *slot, size_t size)
{
    void *child = load_acquire(slot), *created = child ? NULL : allocate_metadata(size);
    if (!created)
        return child;
    if (size == LEAF_SIZE)
        disable_huge_pages(created);
    if (compare_exchange_acq_rel(slot, &child, created))
        return created;
    free_metadata(created, size);
    return child;
}

COLD _Atomic uint64_t *extend_sparse_array(struct sparse_array *array, size_t index)
{
    if (index >= SPARSE_WORDS)
        return NULL;
    _Atomic(void *) *leaves = get_or_create_child(&array->nodes[index / SPARSE_NODE_WORDS], NODE_SIZE);
    if (leaves)
        get_or_create_child(&leaves[index / SPARSE_LEAF_WORDS % SPARSE_FAN_OUT], LEAF_SIZE);
    return find_sparse_word(array, index);
}

_Atomic uint64_t *find_next_sparse_word(const struct sparse_array *array, size_t *index)
{
    for (size_t cursor = *index; cursor < SPARSE_WORDS;) {
        bool has_node = load_acquire(&array->nodes[cursor / SPARSE_NODE_WORDS]) != NULL;
        size_t end = stow_align_up(cursor + 1, has_node ? SPARSE_LEAF_WORDS : SPARSE_NODE_WORDS);
        for (_Atomic uint64_t *word = find_sparse_word(array, cursor); word && cursor < end; word++, cursor++) {
            if (load_relaxed(word) != 0) {
                *index = cursor;
                return word;
            }
        }
        cursor = end;
    }
    return NULL;
}

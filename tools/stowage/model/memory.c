/* Checked allocation, arenas, interned values and hash tables. */
#include <stdarg.h>
#include <stdckdint.h>
#include <utlist.h>

#include "model/model.h"

#undef uthash_fatal
#define uthash_fatal(message) exit_out_of_memory()

/* Each block is a separate heap allocation, so that arrays can grow in place and sanitizers see every object. */
struct arena_block {
    struct arena_block *prev, *next;
    alignas(max_align_t) char data[];
};

struct interned_value {
    UT_hash_handle hh;
    size_t reference_count;
    uint64_t last_arena_id; /* Avoids a second reference when one arena interns the value repeatedly. */
    alignas(uint64_t) char bytes[];
};

/* The layout that every table item begins with. */
struct item {
    UT_hash_handle hh;
    alignas(uint64_t) char key[];
};

static struct interned_value *interned_values;
static uint64_t arena_count;

void exit_out_of_memory(void)
{
    exit(print_error("out of memory"));
}

void *check_allocation(void *ptr)
{
    if (!ptr)
        exit_out_of_memory();
    return ptr;
}

void *allocate_zeroed(size_t count, size_t size)
{
    return check_allocation(calloc(count ? count : 1, size));
}

char *copy_string(const char *string)
{
    return check_allocation(strdup(string));
}

char *format_string(const char *format, ...)
{
    char *string;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&string, format, arguments);
    va_end(arguments);
    return check_allocation(length < 0 ? NULL : string);
}

static size_t compute_block_size(size_t count, size_t size)
{
    size_t total;
    if (ckd_mul(&total, count, size) || ckd_add(&total, total, sizeof(struct arena_block)))
        exit_out_of_memory();
    return total;
}

static void *link_block(struct arena *arena, struct arena_block *block)
{
    DL_APPEND(arena->blocks, block);
    return block->data;
}

static struct arena_block *unlink_block(struct arena *arena, void *data)
{
    struct arena_block *block = (struct arena_block *)data - 1;
    DL_DELETE(arena->blocks, block);
    return block;
}

void *allocate_in_arena(struct arena *arena, size_t count, size_t size)
{
    return link_block(arena, allocate_zeroed(1, compute_block_size(count, size)));
}

void *grow_array(struct arena *arena, void *items, size_t item_count, size_t item_size)
{
    /* The capacity is implicit: it is `item_count` rounded up to a power of two. */
    if (item_count & (item_count - 1))
        return items;
    size_t capacity = item_count ? 2 * item_count : 1;
    if (!arena)
        return check_allocation(reallocarray(items, capacity, item_size));
    struct arena_block *block = items ? unlink_block(arena, items) : NULL;
    return link_block(arena, check_allocation(realloc(block, compute_block_size(capacity, item_size))));
}

static void release_value(struct interned_value *value)
{
    if (--value->reference_count > 0)
        return;
    HASH_DELETE(hh, interned_values, value);
    free(value);
}

void free_arena(struct arena *arena)
{
    for (size_t i = 0; i < arena->reference_count; i++)
        release_value(arena->references[i]);
    free(arena->references);
    struct arena_block *block, *next;
    DL_FOREACH_SAFE (arena->blocks, block, next)
        free(block);
    *arena = (struct arena){};
}

const void *intern_bytes(struct arena *arena, const void *bytes, size_t size)
{
    struct interned_value *value;
    HASH_FIND(hh, interned_values, bytes, (unsigned)size, value);
    if (!value) {
        value = allocate_zeroed(1, sizeof *value + size);
        memcpy(value->bytes, bytes, size);
        HASH_ADD_KEYPTR(hh, interned_values, value->bytes, (unsigned)size, value);
    }
    if (arena->id == 0)
        arena->id = ++arena_count;
    if (value->last_arena_id != arena->id) {
        value->last_arena_id = arena->id;
        value->reference_count++;
        APPEND(arena->references, arena->reference_count, value);
    }
    return value->bytes;
}

const char *intern_string(struct arena *arena, const char *string)
{
    return string ? intern_bytes(arena, string, strlen(string) + 1) : NULL;
}

struct name intern_name(struct arena *arena, struct name name)
{
    name.space = intern_string(arena, name.space);
    name.label = intern_string(arena, name.label);
    name.site = intern_string(arena, name.site);
    name.library = intern_string(arena, name.library);
    return name;
}

/* Below this line, uthash allocates its buckets in the `arena` parameter of the calling function. */
#undef uthash_malloc
#undef uthash_free
#define uthash_malloc(size) allocate_in_arena(arena, 1, size)
#define uthash_free(ptr, size) free(unlink_block(arena, ptr))

/* Callers declare tables with their own item types, so the head pointer is copied as bytes. */
static struct item *load_table(const void *table_address)
{
    struct item *table;
    memcpy(&table, table_address, sizeof(struct item *));
    return table;
}

static void store_table(void *table_address, struct item *table)
{
    memcpy(table_address, &table, sizeof(struct item *));
}

void *find_item(const void *table, const void *key, size_t key_size)
{
    struct item *item;
    HASH_FIND(hh, (const struct item *)table, key, (unsigned)key_size, item);
    return item;
}

void *get_item(struct arena *arena, void *table_address, const void *key, size_t key_size, size_t item_size)
{
    struct item *table = load_table(table_address), *item = find_item(table, key, key_size);
    if (item)
        return item;
    item = allocate_in_arena(arena, 1, item_size);
    memcpy(item->key, key, key_size);
    HASH_ADD_KEYPTR(hh, table, item->key, (unsigned)key_size, item);
    store_table(table_address, table);
    return item;
}

void *get_named_item(struct arena *arena, void *table_address, struct name name, size_t item_size)
{
    struct item *item = find_item(load_table(table_address), &name, sizeof name);
    if (item)
        return item;
    name = intern_name(arena, name);
    return get_item(arena, table_address, &name, sizeof name, item_size);
}

size_t count_items(const void *table)
{
    return HASH_COUNT((const struct item *)table);
}

void remove_items(struct arena *arena, void *table_address, bool (*is_removed)(const void *item, const void *context),
                  const void *context)
{
    struct item *table = load_table(table_address), *item, *next;
    HASH_ITER (hh, table, item, next)
        if (is_removed(item, context))
            HASH_DELETE(hh, table, item);
    store_table(table_address, table);
}

void sort_items(void *table_address, int (*compare)(const void *first, const void *second))
{
    struct item *table = load_table(table_address);
    HASH_SORT(table, compare);
    store_table(table_address, table);
}

/* Encodes which fields of `name` are set. */
static uint64_t get_field_mask(const struct name *name)
{
    return (name->space ? 1U : 0) | (name->label ? 2U : 0) | (name->site ? 4U : 0) | (name->library ? 8U : 0) |
           (name->is_kept ? 16U : 0) | (name->is_suppressed ? 32U : 0);
}

int compare_names(const struct name *a, const struct name *b)
{
    const char *strings[][2] = {
        {a->space, b->space}, {a->label, b->label}, {a->site, b->site}, {a->library, b->library}};
    int order = compare_u64(get_field_mask(a), get_field_mask(b));
    for (size_t i = 0; order == 0 && i < sizeof strings / sizeof *strings; i++)
        order = strings[i][0] ? strcmp(strings[i][0], strings[i][1]) : 0;
    return order;
}

static int compare_weights(const struct item *a, const struct item *b, double (*get_weight)(const void *item))
{
    double difference = get_weight(b) - get_weight(a);
    if (difference != 0)
        return difference < 0 ? -1 : 1;
    return compare_names((const struct name *)a->key, (const struct name *)b->key);
}

void sort_by_weight(void *table_address, double (*get_weight)(const void *item))
{
    struct item *table = load_table(table_address);
#define COMPARE_WEIGHTS(a, b) compare_weights(a, b, get_weight)
    HASH_SORT(table, COMPARE_WEIGHTS);
    store_table(table_address, table);
}

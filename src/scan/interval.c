/* Sorting, binary search and sets of address intervals, without malloc. */
#include "scan/scan.h"

#include <string.h>

struct merge_sort {
    struct array *array;
    bool (*is_before)(const void *a, const void *b);
    struct array scratch;
};

static size_t find_run_end(const struct merge_sort *sort, size_t start)
{
    const struct array *array = sort->array;
    size_t end = start + 1;
    while (end < array->count && !sort->is_before(get_array_item(array, end), get_array_item(array, end - 1)))
        end++;
    return end;
}

static void merge_runs(struct merge_sort *sort, size_t start, size_t middle, size_t end)
{
    struct array *array = sort->array;
    size_t size = array->item_size;
    char *to = get_array_item(array, start), *right = get_array_item(array, middle);
    while (!sort->is_before(right, to))
        to += size;
    char *left = memcpy(sort->scratch.items, to, (size_t)(right - to));
    const char *left_end = left + (right - to), *right_end = get_array_item(array, end);
    for (; left < left_end; to += size) {
        char **from = right < right_end && sort->is_before(right, left) ? &right : &left;
        memcpy(to, *from, size);
        *from += size;
    }
}

/* Returns an upper bound on the number of sorted runs that remain, or 0 if metadata allocation fails. */
static size_t merge_adjacent_runs(struct merge_sort *sort)
{
    size_t runs = 0, count = sort->array->count;
    for (size_t start = 0, end; start < count; start = end, runs++) {
        size_t middle = find_run_end(sort, start);
        end = middle < count ? find_run_end(sort, middle) : count;
        if (middle < end && !reserve_array(&sort->scratch, count))
            return 0;
        if (middle < end)
            merge_runs(sort, start, middle, end);
    }
    return runs;
}

void sort_array(struct array *array, bool (*is_before)(const void *a, const void *b))
{
    struct merge_sort sort = {array, is_before, {.item_size = array->item_size}};
    while (merge_adjacent_runs(&sort) > 1)
        continue;
    array->has_failed |= sort.scratch.has_failed;
    destroy_array(&sort.scratch);
}

size_t find_upper_bound_between(const struct array *array, uintptr_t address, size_t low, size_t high)
{
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        uintptr_t start;
        memcpy(&start, get_array_item(array, middle), sizeof start);
        if (start <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

size_t find_upper_bound(const struct array *array, uintptr_t address)
{
    return find_upper_bound_between(array, address, 0, array->count);
}

void add_address_interval(struct array *ranges, uintptr_t start, uintptr_t end)
{
    struct address_interval *range = start < end ? append_array_item(ranges) : NULL;
    if (range)
        *range = (struct address_interval){start, end};
}

static bool is_interval_before(const void *a, const void *b)
{
    return ((const struct address_interval *)a)->start < ((const struct address_interval *)b)->start;
}

void sort_address_intervals(struct array *ranges)
{
    sort_array(ranges, is_interval_before);
}

void merge_address_intervals(struct array *ranges)
{
    sort_address_intervals(ranges);
    struct address_interval *all = (struct address_interval *)ranges->items;
    size_t kept = 0;
    for (size_t i = 0; i < ranges->count; i++) {
        if (kept > 0 && all[i].start <= all[kept - 1].end)
            all[kept - 1].end = max_size(all[kept - 1].end, all[i].end);
        else
            all[kept++] = all[i];
    }
    ranges->count = kept;
}

bool find_next_uncovered_interval(const struct array *ranges, struct address_interval *rest,
                                  struct address_interval *gap)
{
    const struct address_interval *all = (const struct address_interval *)ranges->items;
    size_t next = find_upper_bound(ranges, rest->start);
    gap->start = next > 0 ? max_size(rest->start, all[next - 1].end) : rest->start;
    gap->end = next < ranges->count ? min_size(rest->end, all[next].start) : rest->end;
    rest->start = gap->end;
    return gap->start < gap->end;
}

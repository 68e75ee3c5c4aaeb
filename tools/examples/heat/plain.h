/* The Stowage calls that the solver uses, implemented with malloc and raw indexing as a baseline for timing. */
#ifndef HEAT_PLAIN_H
#define HEAT_PLAIN_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define STOW_OK 0
#define STOW_MEMORY_HOST 2
#define STOW_MEMORY_DEVICE 5

/* A space is represented by its name. Only "host" exists. */
typedef const char stow_space;

#define stow_host() "host"
#define stow_space_get(name) (strcmp(name, "host") == 0 ? "host" : NULL)
#define stow_space_name(space) (space)
#define stow_space_type(space) ((void)(space), STOW_MEMORY_HOST)
#define stow_last_message() "malloc failed, or the space is not \"host\", which is the only one in this build"

static inline void *stow_realloc(void *ptr, size_t size)
{
    return realloc(ptr, size);
}

#define stow_calloc(space, label, count, size) ((void)(space), (void)(label), calloc(count, size))
#define STOW_NEW(space, label, T, count) ((T *)malloc(((count) ? (count) : 1) * sizeof(T)))
#define stow_realloc_in(space, label, ptr, size) stow_realloc(ptr, size)
#define stow_release(ptr) free(ptr)
#define stow_copy(dst, src, size) (memmove(dst, src, size), STOW_OK)

/* Queue operations are synchronous here, so any non-NULL pointer serves as a queue. */
typedef const char stow_queue;

#define stow_queue_create(space) (space)
#define stow_queue_native(queue) NULL
#define stow_queue_wait(queue) STOW_OK
#define stow_queue_destroy(queue) STOW_OK
#define stow_alloc_async(queue, space, label, size) ((void)(queue), malloc(size))
#define stow_release_async(queue, ptr) free(ptr)
#define stow_memset_async(queue, dst, byte, size) (memset(dst, byte, size), STOW_OK)
#define stow_copy_async(queue, dst, src, size) stow_copy(dst, src, size)

#define stow_check_all() STOW_OK
#define stow_print_records(out, space, detail) ((void)0)
#define stow_region_pop() ((void)0)
#define stow_region_push(name) ((void)0)
#define stow_relabel(ptr, label) ((void)0)
#define stow_step() ((void)0)

typedef struct stow_view {
    void *data;
    int64_t extents[2];
} stow_view;

#define STOW_VIEW(T, ptr, rows, columns) ((stow_view){ptr, {rows, columns}})
#define STOW_AT(T, view, i, j) ((T *)(view).data)[(i) * (view).extents[1] + (j)]
#define stow_view_data(view) ((view).data)
#define stow_view_extent(view, dim) ((view).extents[dim])

/* Plain loops over two ranges. The body is the last argument, after up to two views. */
#define STOW_FOR(rows, columns, ...) LOOP rows LOOP columns LAST(__VA_ARGS__)
#define LAST(...) FOURTH(__VA_ARGS__, THIRD, SECOND, FIRST, 0)(__VA_ARGS__)
#define FOURTH(a, b, c, d, ...) d
#define THIRD(a, b, c) c
#define SECOND(a, b) b
#define FIRST(a) a
#define LOOP(index, first, end) for (int64_t index = (first); (index) < (end); (index)++)

#endif

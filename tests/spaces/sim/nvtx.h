/*
 * A simulated NVTX tool, which NVTX_INJECTION64_PATH attaches. It aborts on a region that is outside its heap or
 * overlaps another region, and on an unknown handle.
 */
#ifndef STOWAGE_TESTS_SIM_NVTX_H
#define STOWAGE_TESTS_SIM_NVTX_H

#include <stddef.h>

/* Returns whether a memory checker would let a kernel access `ptr`. */
bool tool_is_accessible(const void *ptr);

/* Returns the name of the region that contains `ptr`: "" if it is unnamed, and NULL if there is no such region. */
const char *tool_get_region_name(const void *ptr);

size_t tool_get_heap_count(void);

/* Returns the number of time ranges called `name` that have started and not ended. */
size_t tool_get_open_range_count(const char *name);

#endif

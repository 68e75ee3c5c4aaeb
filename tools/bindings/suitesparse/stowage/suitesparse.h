/**
 * Routes the allocations of CHOLMOD, UMFPACK, KLU and the rest of SuiteSparse through Stowage. GraphBLAS has separate
 * hooks, and is not covered.
 *
 * Header-only, so that it compiles against the program's SuiteSparse. Names that end in an underscore are private.
 */
#ifndef STOWAGE_SUITESPARSE_H
#define STOWAGE_SUITESPARSE_H

#include <SuiteSparse_config.h>
#include <stowage/stowage.h>

/* SuiteSparse 7 replaced the public hook table with accessor functions. */
#if SUITESPARSE_MAIN_VERSION >= 7
#define STOW_SUITESPARSE_GET_(hook) SuiteSparse_config_##hook##_get()
#define STOW_SUITESPARSE_SET_(hook, function) SuiteSparse_config_##hook##_set(function)
#else
#define STOW_SUITESPARSE_GET_(hook) (SuiteSparse_config.hook)
#define STOW_SUITESPARSE_SET_(hook, function) (SuiteSparse_config.hook = (function))
#endif

/* The label and site of every block, because SuiteSparse does not pass the caller to its hooks. */
#define STOW_SUITESPARSE_NAME_ "SuiteSparse"

static struct {
    stow_space *space;
    void *(*previous_realloc)(void *ptr, size_t size);
    void (*previous_free)(void *ptr);
} stow_suitesparse_;

/* Tests whether `ptr` is from the previous allocator. A released Stowage block is not, so a double free is reported. */
static inline int stow_suitesparse_is_foreign_(const void *ptr)
{
    return ptr && !stow_lookup(ptr, NULL) && stow_memory_type_of(ptr) != STOW_MEMORY_HOST;
}

static inline void *stow_suitesparse_malloc_(size_t size)
{
    return stow_alloc_at(stow_suitesparse_.space, STOW_SUITESPARSE_NAME_, size, STOW_SUITESPARSE_NAME_, 0);
}

static inline void *stow_suitesparse_calloc_(size_t count, size_t size)
{
    return stow_calloc_at(stow_suitesparse_.space, STOW_SUITESPARSE_NAME_, count, size, STOW_SUITESPARSE_NAME_, 0);
}

static inline void *stow_suitesparse_realloc_(void *ptr, size_t size)
{
    if (stow_suitesparse_is_foreign_(ptr))
        return stow_suitesparse_.previous_realloc(ptr, size);
    return ptr ? stow_realloc_at(ptr, size, STOW_SUITESPARSE_NAME_, 0) : stow_suitesparse_malloc_(size);
}

static inline void stow_suitesparse_free_(void *ptr)
{
    if (stow_suitesparse_is_foreign_(ptr))
        stow_suitesparse_.previous_free(ptr);
    else
        stow_release_at(ptr, STOW_SUITESPARSE_NAME_, 0);
}

/**
 * Makes SuiteSparse allocate in `space`, with the label "SuiteSparse". Existing allocations stay with their original
 * allocator. A later call changes the space for new blocks.
 *
 * SuiteSparse_start() restores the default hooks, so it must come first. No other thread may be in SuiteSparse.
 *
 * @return STOW_OK, or STOW_ERR_INVALID if `space` is NULL or not host-addressable. The last error is not set.
 */
static inline stow_status stow_route_suitesparse(stow_space *space)
{
    if (!space || stow_space_type(space) == STOW_MEMORY_DEVICE)
        return STOW_ERR_INVALID;
    /* Save the hooks only once: each translation unit has its own copies, and two copies could call each other. */
    if (!stow_suitesparse_.space) {
        stow_suitesparse_.previous_realloc = STOW_SUITESPARSE_GET_(realloc_func);
        stow_suitesparse_.previous_free = STOW_SUITESPARSE_GET_(free_func);
    }
    stow_suitesparse_.space = space;
    STOW_SUITESPARSE_SET_(malloc_func, stow_suitesparse_malloc_);
    STOW_SUITESPARSE_SET_(calloc_func, stow_suitesparse_calloc_);
    STOW_SUITESPARSE_SET_(realloc_func, stow_suitesparse_realloc_);
    STOW_SUITESPARSE_SET_(free_func, stow_suitesparse_free_);
    return STOW_OK;
}

#endif

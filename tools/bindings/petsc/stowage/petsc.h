/**
 * Routes PETSc's allocations through Stowage.
 *
 * Header-only, so that it compiles against the program's PETSc and MPI. Names that end in an underscore are private.
 */
#ifndef STOWAGE_PETSC_H
#define STOWAGE_PETSC_H

#include <malloc.h>
#include <petscsys.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>

#if PETSC_MEMALIGN > 64
#error "PETSC_MEMALIGN is more than the 64 bytes that every block has"
#endif

static stow_space *stow_petsc_space_;

static inline PetscErrorCode stow_petsc_raise_error_(PetscErrorCode code, const char *reason, int line,
                                                     const char *function, const char *file)
{
    return PetscError(PETSC_COMM_SELF, line, function, file, code, PETSC_ERROR_INITIAL, "Stowage: %s", reason);
}

static inline PetscErrorCode stow_petsc_set_result_(void *block, int line, const char *function, const char *file,
                                                    void **result)
{
    if (!block)
        return stow_petsc_raise_error_(PETSC_ERR_MEM, stow_last_message(), line, function, file);
    *result = block;
    return (PetscErrorCode)0;
}

/* Returns NULL for a `size` of 0, as PETSc's default allocator does. PETSc relies on that. */
static inline PetscErrorCode stow_petsc_malloc_(size_t size, PetscBool clear, int line, const char *function,
                                                const char *file, void **result)
{
    *result = NULL;
    if (size == 0)
        return (PetscErrorCode)0;
    return stow_petsc_set_result_(clear ? stow_calloc_at(stow_petsc_space_, function, 1, size, file, line)
                                        : stow_alloc_at(stow_petsc_space_, function, size, file, line),
                                  line, function, file, result);
}

/* `ptr` may come from malloc(), if it was allocated before stow_route_petsc() or after PetscMallocSetDRAM(). */
static inline PetscErrorCode stow_petsc_free_(void *ptr, int line, const char *function, const char *file)
{
    (void)function;
    stow_free_at(ptr, file, line);
    return (PetscErrorCode)0;
}

static inline PetscErrorCode stow_petsc_realloc_(size_t size, int line, const char *function, const char *file,
                                                 void **result)
{
    void *old = *result;
    if (size == 0) {
        *result = NULL;
        return stow_petsc_free_(old, line, function, file);
    }
    /* realloc() may not preserve PETSC_MEMALIGN, so move a block from malloc() into Stowage. */
    if (old && !stow_lookup(old, NULL) && stow_memory_type_of(old) != STOW_MEMORY_HOST) {
        void *new_block = stow_alloc_at(stow_petsc_space_, function, size, file, line);
        if (new_block) {
            size_t old_size = malloc_usable_size(old);
            memcpy(new_block, old, old_size < size ? old_size : size);
            free(old);
        }
        return stow_petsc_set_result_(new_block, line, function, file, result);
    }
    return stow_petsc_set_result_(stow_realloc_in_at(stow_petsc_space_, function, old, size, file, line), line,
                                  function, file, result);
}

/**
 * Makes PETSc allocate in `space` until PetscFinalize(). A block's label is the PETSc function that requested it, and
 * its site is PETSc's file and line. An allocation failure is PETSC_ERR_MEM.
 *   - Call it before each PetscInitialize(). A later call works only with an optimized PETSc; existing allocations then
 *     stay untracked, and are freed correctly.
 *   - Call PetscFree() before PetscFinalize(), which restores the default allocator.
 *   - -malloc_debug, -malloc_dump, -malloc_view and -log_view_memory install another allocator, so PetscInitialize()
 *     fails with "cannot call multiple times". With a debug build of PETSc, this call sets `-malloc_debug 0`.
 *
 * @return 0, or an error raised through PETSc's handler, with no effect: PETSC_ERR_ARG_WRONG if `space` is NULL or not
 *         host-addressable, or PETSC_ERR_SUP if PETSc already has another allocator.
 */
static inline PetscErrorCode stow_route_petsc(stow_space *space)
{
    PetscErrorCode error;
    if (!space || stow_space_type(space) == STOW_MEMORY_DEVICE)
        return stow_petsc_raise_error_(PETSC_ERR_ARG_WRONG, "PETSc needs a space the host can address", __LINE__,
                                       __func__, __FILE__);
    error = PetscMallocSet(stow_petsc_malloc_, stow_petsc_free_, stow_petsc_realloc_);
    if (error)
        return error;
    stow_petsc_space_ = space;
#ifdef PETSC_USE_DEBUG
    /* Otherwise PetscInitialize() would also try to install the tracing allocator, and fail. */
    if (!PetscInitializeCalled)
        error = PetscOptionsSetValue(NULL, "-malloc_debug", "0");
#endif
    return error;
}

#endif

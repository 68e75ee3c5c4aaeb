/** The version, and the compiler abstractions that the other headers use. */
#ifndef STOWAGE_BASE_H
#define STOWAGE_BASE_H

#include <stddef.h>
#include <stdint.h>

/* Private: as the `line` of an _at function, says that `file` is a return address. The Fortran module uses it. */
#define STOW_LINE_OF_RETURN_ADDRESS_ (-2147483647 - 1)

#define STOW_VERSION_MAJOR 0
#define STOW_VERSION_MINOR 1
#define STOW_VERSION_PATCH 0

#ifdef __cplusplus
#define STOW_BEGIN_DECLS extern "C" {
#define STOW_END_DECLS }
#define STOW_ALIGNOF(T) alignof(T)
#define STOW_CAST(T, value) static_cast<T>(value)
#define STOW_UINTPTR_(ptr) reinterpret_cast<uintptr_t>(ptr)
#else
#define STOW_BEGIN_DECLS
#define STOW_END_DECLS
#define STOW_ALIGNOF(T) _Alignof(T)
#define STOW_CAST(T, value) ((T)(value))
#define STOW_UINTPTR_(ptr) ((uintptr_t)(ptr))
#endif

#define STOW_API __attribute__((visibility("default")))
#define STOW_PRINTF(string, first) __attribute__((format(printf, string, first)))

/** Declares an inline function for both host and device code. */
#if defined(__CUDACC__) || defined(__HIPCC__)
#define STOW_INLINE static inline __host__ __device__
#else
#define STOW_INLINE static inline
#endif

STOW_BEGIN_DECLS

/** Returns the version of the loaded library as a static string, "major.minor.patch". */
STOW_API const char *stow_version(void);

STOW_END_DECLS

#endif

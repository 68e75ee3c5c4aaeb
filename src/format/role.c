/* The tables that classify modules, functions and programs. */
#include "format/site.h"

#include <fnmatch.h>
#include <string.h>

/* Defines a NULL-terminated array of glob patterns. */
#define LIST(name, ...) static const char *const name[] = {__VA_ARGS__, NULL}

LIST(libc_modules, "libc.so*", "libc-[0-9]*", "ld-linux*", "ld-[0-9]*", "libpthread[.-]*", "libdl[.-]*", "librt[.-]*");
LIST(language_modules, "libstdc++*", "libc++*", "libgcc_s*", "libstowage_all.*");
LIST(openmp_modules, "libgomp[.-]*", "libomp[.-]*", "libiomp5*", "libnvomp*", "libcraymp*");
LIST(runtime_modules, "libmpi[._]*", "libmpich*", "libmpicxx*", "libmpifort*", "libopen-pal*", "libopen-rte*",
     "libmca_*", "mca_*", "libpmi*", "libuc[mpst].*", "libuc[mpst]_*", "libfabric*", "libpsm*", "libomptarget*",
     "libgomp-plugin*", "libgfortran*", "libifcore*", "libflang*", "libnvf.*", "libnss_*", "libcuda.*", "libcudart*",
     "libnvidia*", "libcublas*", "libcusparse*", "libcusolver*", "libcufft*", "libcurand*", "libcudnn*", "libcutensor*",
     "libcufile*", "libcupti*", "libnvrtc*", "libnvJitLink*", "libnvperf*", "libnvblas*", "libnvshmem*", "libnvvm.*",
     "libnvfatbin.*", "libnvjpeg.*", "libnpp[cis]*", "libcudss*", "libpcsamplingutil.*", "libnccl*", "libamdhip64*",
     "libhsa-runtime*", "libhiprtc*", "libamd_comgr*", "librocprofiler*", "libroctracer*", "librccl*", "librocblas*",
     "librocsparse*", "librocsolver*", "librocfft*", "librocrand*", "libhipblas*", "libhipsparse*", "libhipsolver*",
     "libhipfft*", "libhiprand*");
/*
 * Libraries that runtimes use, and that programs may also call directly. Their plugins are listed too, because a plugin
 * is in no module's DT_NEEDED entries.
 */
LIST(support_modules, "libhwloc*", "hwloc_*", "libevent*", "libibverbs*", "lib*-rdmav*", "libkokkoscore*",
     "libtrilinos_kokkoscore*");
LIST(stowage_modules, "libstowage.so*", "libstowage-cuda.so", "libstowage-hip.so", "libstowage-omp.so",
     "libstowage-sycl.so", "libstowage-naming.so");
LIST(allocator_modules, "libjemalloc*", "libtcmalloc*", "libmimalloc*", "libtbbmalloc*");

/*
 * libc functions whose result belongs to the caller. That includes fopen's FILE, but not its lazily allocated buffer.
 */
LIST(libc_for_caller, "strdup", "strndup", "wcsdup", "reallocarray", "asprintf", "vasprintf", "__asprintf_chk",
     "__vasprintf_chk", "getline", "getdelim", "realpath", "canonicalize_file_name", "getcwd", "get_current_dir_name",
     "tempnam", "fopen", "fopen64", "fdopen", "fmemopen", "fopencookie", "open_memstream", "open_wmemstream", "tmpfile",
     "tmpfile64", "popen", "setmntent", "fclose", "opendir", "fdopendir", "scandir*", "glob", "glob64", "wordexp",
     "regcomp", "getifaddrs", "backtrace_symbols", "tsearch", "hcreate*", "duplocale", "_obstack_*", "argz_*",
     "__sched_cpualloc", "__isoc*scanf", "sscanf", "fscanf");
/* libc functions that allocate stream buffers, or cache users, translations and character sets, for libc itself. */
LIST(libc_internal, "_IO_doallocbuf", "_IO_wdoallocbuf", "_IO_file_doallocate", "_IO_default_pbackfail", "getpw*",
     "getlogin*", "dcgettext", "btowc", "wctob", "mbrtowc", "mbs*towcs", "wcrtomb", "wcs*tombs");
LIST(runtime_for_caller, "MPI_Alloc_mem", "PMPI_Alloc_mem", "omp_alloc", "omp_aligned_alloc", "omp_calloc",
     "omp_aligned_calloc", "omp_realloc");
LIST(runtime_startup, "MPI_Init*", "PMPI_Init*", "ompi_mpi_init", "cuInit", "hipInit");
/* Fortran intrinsics whose result libgfortran allocates when it is assigned to an allocatable array. */
LIST(intrinsics, "_gfortran_*pack*", "_gfortran_spread*", "_gfortran_reshape*", "_gfortran_cshift*",
     "_gfortran_eoshift*", "_gfortran_matmul*", "_gfortran_transpose*", "_gfortran_*sum_*", "_gfortran_*product_*",
     "_gfortran_*m[ai][xn]val*", "_gfortran_*m[ai][xn]loc*", "_gfortran_*findloc*", "_gfortran_*all_[il]*",
     "_gfortran_*any_[il]*", "_gfortran_*parity_*", "_gfortran_count_*", "_gfortran_norm2_*", "_gfortran_shape_*",
     "_gfortran_bessel_*", "_gfortran_string_*");
LIST(device_allocators, "cudaMalloc*", "cudaHostAlloc", "cudaGraphAddMemAllocNode");
LIST(cxx_internal, "_ZNSt8ios_base15sync_with_stdio*", "_ZNSt8ios_base4Init*", "_ZNSt6locale*", "__cxa_thread_atexit",
     "_GLOBAL__sub_I_eh_alloc*");
/* Kokkos::initialize, and the functions that it reaches by tail calls, which leave no frame. */
LIST(kokkos_internal, "_ZN6Kokkos10initializeE*", "_ZN6Kokkos4Impl14pre_initializeE*",
     "_ZN6Kokkos4Impl15post_initializeE*", "_ZN6Kokkos*15impl_initializeE*", "_ZN6Kokkos4Impl16ExecSpaceManager*",
     "_ZN12_GLOBAL__N_1*initialize_*N6Kokkos22InitializationSettingsE*");
LIST(kokkos_views, "_ZNK6Kokkos9HostSpace13impl_allocate*", "_ZNK6Kokkos9HostSpace8allocate*");

/* operator new, the standard templates, Kokkos, Thrust, CUB, and the typed cudaMalloc and hipMalloc. */
LIST(wrappers, "_ZZN6Kokkos*", "_ZZNK6Kokkos*", "_ZZS[tabsiod]*", "_ZZNS[tabsiod]*", "_ZZNKS[tabsiod]*", "_Zn[wa]m*",
     "_ZS[tabsiod]*", "_ZNS[tabsiod]*", "_ZNKS[tabsiod]*", "_ZN9__gnu_cxx*", "_ZN6Kokkos*", "_ZNK6Kokkos*",
     "_ZN6thrust*", "_ZNK6thrust*", "_ZN3cub*", "_ZL??cudaMalloc*", "_Z??cudaMalloc*", "_ZL9hipMallocI*",
     "_ZL??hipMalloc*", "_ZL13hipHostMallocI*");
LIST(static_cudart, "__cudart*", "libcudart_static_*", "_ZN6cudart*");
LIST(static_gfortran, "_gfortran_*", "_gfortrani_*");

LIST(system_paths, "/usr/bin/*", "/usr/sbin/*", "/usr/lib/*", "/usr/lib64/*", "/usr/libexec/*", "/bin/*", "/sbin/*",
     "/lib/*", "/lib64/*");
LIST(system_headers, "/usr/include/*", "*/include/c++/*", "*/Kokkos_*.hpp", "*/thrust/*", "*/cub/*.cuh");

/* These match in any directory. The other lists of programs match only in system directories. */
LIST(launchers, "mpirun", "mpiexec", "mpiexec.*", "orterun", "orted", "prterun", "prte", "prted", "srun", "hydra_*",
     "sh", "bash", "zsh", "tcsh", "numactl", "hwloc-bind", "apptainer", "singularity");
/* Container tools are included because a process with a watcher thread could not enter a user namespace. */
LIST(system_launchers, "dash", "ksh*", "mksh", "bsd-csh", "fish", "env", "time", "timeout", "nice", "ionice", "nohup",
     "setsid", "stdbuf", "taskset", "chrt", "prlimit", "setarch", "flock", "xargs", "make", "ninja", "ctest", "busybox",
     "ssh", "sudo", "jsrun", "aprun", "flux", "unshare", "nsenter", "bwrap", "starter", "podman", "crun", "runc",
     "ch-run", "enroot*");
LIST(utilities, "basename", "cat", "chmod", "cmp", "cp", "cut", "date", "df", "dirname", "echo", "expr", "false",
     "free", "getconf", "getent", "grep", "head", "hostname", "id", "kill", "ln", "locale", "ls", "lscpu", "mkdir",
     "mkfifo", "mktemp", "mv", "nproc", "nvidia-smi", "printenv", "printf", "ps", "pwd", "readlink", "realpath", "rm",
     "rmdir", "scontrol", "seq", "sleep", "stat", "sync", "tail", "tee", "test", "touch", "tput", "tr", "true", "uname",
     "uniq", "wc", "whoami");
LIST(filters, "[gm]awk", "bc", "bzip2", "diff", "du", "find", "git", "gzip", "rsync", "sed", "sort", "tar", "tclsh*",
     "xz", "zstd");

/* Called for every symbol of a module, so it rejects most values of `string` without calling fnmatch(). */
static bool matches_glob(const char *pattern, const char *string)
{
    size_t same = 0;
    while (pattern[same] && pattern[same] == string[same])
        same++;
    if (pattern[same] == '*' || pattern[same] == '?' || pattern[same] == '[')
        return fnmatch(pattern + same, string + same, 0) == 0;
    return pattern[same] == string[same];
}

static bool matches_any_glob(const char *const *list, const char *string)
{
    while (*list && !matches_glob(*list, string))
        list++;
    return *list != NULL;
}

enum code_role get_module_role(const char *name)
{
    if (matches_any_glob(libc_modules, name))
        return ROLE_LIBC;
    if (matches_any_glob(language_modules, name))
        return ROLE_LIBRARY;
    if (matches_any_glob(openmp_modules, name))
        return ROLE_OPENMP;
    if (matches_any_glob(runtime_modules, name) || matches_any_glob(allocator_modules, name))
        return ROLE_RUNTIME;
    return matches_any_glob(stowage_modules, name) ? ROLE_STOWAGE : ROLE_PROGRAM;
}

static enum code_role get_program_function_role(const char *symbol, const char **library)
{
    if (matches_any_glob(static_cudart, symbol) || matches_any_glob(static_gfortran, symbol)) {
        *library = matches_any_glob(static_cudart, symbol) ? "libcudart" : "libgfortran";
        return ROLE_RUNTIME;
    }
    return matches_any_glob(wrappers, symbol) ? ROLE_WRAPPER : ROLE_PROGRAM;
}

enum code_role get_function_role(const char *symbol, enum code_role module, const char **library)
{
    if (module == ROLE_LIBC && matches_any_glob(libc_internal, symbol))
        return ROLE_INTERNAL;
    if (module == ROLE_LIBC)
        return matches_any_glob(libc_for_caller, symbol) ? ROLE_FOR_CALLER : module;
    if (matches_any_glob(device_allocators, symbol)) {
        *library = module == ROLE_PROGRAM ? "libcudart" : NULL;
        return ROLE_FOR_CALLER_ON_DEVICE;
    }
    if (matches_any_glob(intrinsics, symbol))
        return ROLE_INTRINSIC;
    if (module == ROLE_RUNTIME && matches_any_glob(runtime_startup, symbol))
        return ROLE_STARTUP;
    if (module != ROLE_PROGRAM && module != ROLE_LIBRARY)
        return matches_any_glob(runtime_for_caller, symbol) ? ROLE_FOR_CALLER : module;
    if (matches_any_glob(kokkos_views, symbol))
        return ROLE_KOKKOS_VIEW;
    if (matches_any_glob(kokkos_internal, symbol)) {
        *library = module == ROLE_PROGRAM ? "libkokkoscore" : NULL;
        return ROLE_INTERNAL;
    }
    if (matches_any_glob(cxx_internal, symbol)) {
        *library = module == ROLE_PROGRAM ? "libstdc++" : NULL;
        return ROLE_INTERNAL;
    }
    return module == ROLE_PROGRAM ? get_program_function_role(symbol, library) : module;
}

bool is_support_library(const char *name)
{
    return matches_any_glob(support_modules, name);
}

bool is_stowage_library(const char *name)
{
    LIST(stowage_libraries, "libstowage.so*", "libstowage_fortran.*", "libstowage_all.*");
    return matches_any_glob(stowage_libraries, name);
}

bool is_system_path(const char *path)
{
    return matches_any_glob(system_paths, path);
}

enum program_kind get_program_kind(const char *path)
{
    const char *name = basename(path);
    if (matches_any_glob(launchers, name))
        return PROGRAM_LAUNCHER;
    if (!is_system_path(path))
        return PROGRAM_USER;
    if (matches_any_glob(system_launchers, name))
        return PROGRAM_LAUNCHER;
    if (matches_any_glob(utilities, name))
        return PROGRAM_UTILITY;
    return matches_any_glob(filters, name) ? PROGRAM_FILTER : PROGRAM_SYSTEM;
}

bool is_system_header(const char *path)
{
    return matches_any_glob(system_headers, path);
}

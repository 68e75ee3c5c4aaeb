# shellcheck shell=bash
# Functions for the scripts in tools/, which source this file from the project's root directory.

jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
may_install=1
use_sycl=0
cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/stowage

say() {
    printf '\n== %s\n' "$*"
}

die() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit 1
}

# Prints the opening comment of the running script.
print_usage() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "tools/${0##*/}"
}

# Handles --help and --no-install, and stores the other arguments in `arguments`.
parse_options() {
    arguments=()
    local argument
    for argument; do
        case $argument in
        -h | --help) print_usage && exit ;;
        --no-install) may_install=0 ;;
        *) arguments+=("$argument") ;;
        esac
    done
}

# consume_flag FLAG: removes FLAG from `arguments`. Fails if it was not there.
consume_flag() {
    local argument remaining=() count=${#arguments[@]}
    for argument in "${arguments[@]}"; do
        [[ $argument == "$1" ]] || remaining+=("$argument")
    done
    arguments=("${remaining[@]}")
    ((${#arguments[@]} < count))
}

refuse_arguments() {
    ((${#arguments[@]} == 0)) && return
    printf '%s: unknown argument "%s"\n' "$0" "${arguments[0]}" >&2
    print_usage >&2
    exit 2
}

require_commands() {
    local name missing=()
    for name; do
        command -v "$name" >/dev/null || missing+=("$name")
    done
    ((${#missing[@]} == 0)) || die "missing programs: ${missing[*]}"
}

# list_missing_packages GROUP...: prints the packages of those groups in packages.txt that are not installed.
list_missing_packages() {
    local group package
    for group; do
        sed -n "s/^$group  *//p" tools/build/packages.txt
    done | tr ' ' '\n' | sort -u | while read -r package; do
        # shellcheck disable=SC2016 # dpkg-query expands the field.
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || echo "$package"
    done
}

run_apt_get() {
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

# install_packages GROUP...: installs those groups of packages.txt. A package that is still missing is fatal only
# in CI: elsewhere, CMake omits the component that needs it and prints the reason.
install_packages() {
    local missing patterns
    mapfile -t missing < <(list_missing_packages "$@")
    if ! command -v apt-get >/dev/null; then
        say "Nothing is installed on a system without apt. On Debian this would need: ${missing[*]}"
        return
    fi
    if ((${#missing[@]} && may_install)); then
        say "Installing with apt-get: ${missing[*]}"
        # Unlike a plain name, a pattern does not fail the whole command if this release lacks the package.
        mapfile -t patterns < <(printf '?exact-name(%s)\n' "${missing[@]}")
        run_apt_get update || true
        run_apt_get install -y --no-install-recommends "${patterns[@]}" || echo "apt-get failed. It needs root or sudo."
        mapfile -t missing < <(list_missing_packages "$@")
    fi
    if ((${#missing[@]})); then
        [[ ${CI:-} != true ]] || die "missing packages: ${missing[*]}"
        say "Continuing without: ${missing[*]}"
    fi
}

# install_conda_environment PREFIX DESCRIPTION ARGUMENT...: installs conda-forge packages, once for all checkouts.
install_conda_environment() {
    [[ ! -f $1/complete ]] || return 0
    if ! ((may_install)) || ! command -v micromamba >/dev/null; then
        die "$2 is required: install it, or put micromamba on the PATH and rerun without --no-install"
    fi
    say "Installing $2 from conda-forge in $1"
    rm -rf "$1"
    micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:3}" ||
        die "cannot install $2"
    touch "$1/complete"
}

# is_compiler_supported COMPILER: succeeds for GCC 16, clang 22 and later versions.
is_compiler_supported() {
    printf '#if __GNUC__ < 16 && __clang_major__ < 22\n#error\n#endif\n' | $1 -E -x c - &>/dev/null
}

is_cmake_supported() {
    cmake -P /dev/stdin <<<'cmake_minimum_required(VERSION 4.4)' &>/dev/null
}

# Where the default compiler or CMake is too old, installs GCC 16 or CMake 4.4 and selects it through CC, CXX and
# PATH. The system's gcc stays first on the PATH, for nvcc.
install_toolchain() {
    local prefix=$cache_directory/gcc-16 name
    if ! is_compiler_supported "${CC:-cc}" || ! is_compiler_supported "${CXX:-c++}"; then
        # --no-deps omits conda's sysroot: the build uses the system's C library, as the system's packages do.
        install_conda_environment "$prefix" "GCC 16" --no-deps {gcc,gxx}_impl_linux-64=16 {binutils,ld}_impl_linux-64 \
            {libgcc,libstdcxx}-devel_linux-64=16 {libgcc,libstdcxx,libgomp,libsanitizer}=16
        for name in gcc g++; do
            printf '#!/bin/sh\nexec "%s" --sysroot=/ "-Wl,-rpath,%s" "$@"\n' \
                "$prefix/bin/x86_64-conda-linux-gnu-$name" "$prefix/lib" >"$prefix/$name.$$"
            chmod +x "$prefix/$name.$$"
            mv "$prefix/$name.$$" "$prefix/$name"
        done
        export CC=$prefix/gcc CXX=$prefix/g++
    fi

    prefix=$cache_directory/cmake-4.4
    if ! is_cmake_supported; then
        install_conda_environment "$prefix" "CMake 4.4" cmake=4.4
        # The environment's other programs must not hide the system's.
        mkdir -p "$prefix/path"
        ln -sf "$prefix"/bin/{cmake,ctest,cpack} "$prefix/path"
        PATH=$prefix/path:$PATH
    fi
}

# Sets `sycl_option` for CMake. With --sycl, installs and selects Intel's SYCL runtime for the CPU. The runtime is
# not added to CMAKE_PREFIX_PATH, because it has its own copies of zlib, hwloc and other libraries.
# shellcheck disable=SC2034 # The caller reads `sycl_option`.
install_sycl() {
    local version=2025.3.2
    local prefix=$cache_directory/sycl-$version
    sycl_option=-DSTOWAGE_SYCL_ROOT=
    ((use_sycl)) || return 0
    install_conda_environment "$prefix" "the SYCL runtime (1 GB)" "intel-sycl-rt=$version" "intel-opencl-rt=$version"
    sycl_option+=$prefix
}

# configure CMAKE_ARGUMENT...: runs CMake, and prints only the project's summary unless it fails.
configure() {
    local output generator=${CMAKE_GENERATOR:-Ninja}
    command -v ninja >/dev/null || generator=${CMAKE_GENERATOR:-Unix Makefiles}
    if ! output=$(CMAKE_GENERATOR=$generator cmake "$@" 2>&1); then
        printf '%s\n' "$output" >&2
        return 1
    fi
    sed -n '/^-- Stowage /,/^-- Configuring/s/^    //p' <<<"$output"
}

# build DIRECTORY CMAKE_ARGUMENT...: builds, and prints only warnings and errors.
build() {
    cmake --build "$1" --parallel "$jobs" "${@:2}" 2>&1 | sed -E '/^(\[[ 0-9%/]+\] |ninja: no work|Consolidate )/d'
}

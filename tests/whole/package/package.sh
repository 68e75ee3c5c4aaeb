#!/usr/bin/env bash
# Usage: package.sh TEST|--list
# Uses the package as another project would. CMakeLists.txt describes the build in STOW_TEST_ variables.
set -euo pipefail
shopt -s inherit_errexit

build=$STOW_TEST_BUILD libdir=$STOW_TEST_LIBDIR version=$STOW_TEST_VERSION clang=$STOW_TEST_CLANG nvcc=$STOW_TEST_NVCC
project=$(realpath "$(dirname "$0")/../../..")
consumer=$project/tests/whole/package/consumer
library=$build/lib/libstowage.so
export LC_ALL=C
unset LD_LIBRARY_PATH CMAKE_BUILD_TYPE DESTDIR

work_directory=$(realpath "$(mktemp -d)")
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

require_command() {
    command -v "$1" >/dev/null && return
    echo "skipped: needs $1"
    exit 77
}

expect_line() {
    grep -qxF -- "$2" <<<"$1" || fail "expected the line \"$2\" in: $1"
}

expect_match() {
    grep -qE -- "$2" <<<"$1" || fail "expected /$2/ in: $1"
}

# read_dynamic_tag FILE TAG: prints the values of TAG in the dynamic section, one per line.
read_dynamic_tag() {
    readelf -d "$1" | sed -n "s/.*($2).*\[\(.*\)\]/\1/p"
}

install_and_move() {
    cmake --install "$build" --prefix "$work_directory/first"
    mv first "$1"
}

# expect_runs_from PROGRAM DIRECTORY: PROGRAM works, and loads the library and module from DIRECTORY.
expect_runs_from() {
    local output
    output=$("$1" host) || fail "$output"
    expect_line "$output" "Stowage $version on host"
    expect_line "$output" "$2/libstowage.so.1"
    if [[ $clang ]]; then
        output=$("$1" omp:0) || fail "$output"
        expect_line "$output" "Stowage $version on omp:0"
        expect_line "$output" "$2/stowage/libstowage-omp.so"
    fi
}

expect_found_in() {
    cmake -S "$consumer" -B user -Dstowage_DIR="$1/$libdir/cmake/stowage"
    cmake --build user
    expect_runs_from user/consumer "$1/$libdir"
}

# link_consumer DIRECTORY: builds ./consumer against the library in DIRECTORY.
link_consumer() {
    "$CC" "$consumer/consumer.c" -I"$project/include" -L"$1" -Wl,-rpath,"$1" -lstowage -o consumer
}

test_find_package_works_after_relocation() {
    install_and_move "moved prefix"
    cmake -S "$consumer" -B user -DCMAKE_PREFIX_PATH="$work_directory/moved prefix"
    expect_found_in "$work_directory/moved prefix"
}

test_pkg_config_works_after_relocation() {
    local flags
    install_and_move moved
    export PKG_CONFIG_PATH=$work_directory/moved/$libdir/pkgconfig
    expect_line "$(pkg-config --modversion stowage)" "$version"
    read -ra flags < <(pkg-config --cflags --libs stowage)
    "$CC" "$consumer/consumer.c" "${flags[@]}" -o consumer
    expect_runs_from ./consumer "$work_directory/moved/$libdir"
}

# expect_tracked COMMAND...: COMMAND runs consumer/plain.c, and reports its leak once.
expect_tracked() {
    local output
    output=$("$@" 2>&1) || fail "$output"
    expect_match "$output" '"leak_block" \(host\).* at .*plain\.c:[0-9]'
    expect_line "$(grep -ci leaked <<<"$output")" 1
}

install_all_and_move() {
    require_command "$build/lib/stowage/libstowage-naming.so"
    install_and_move "$1"
    [[ -e $1/$libdir/libstowage_all.so ]] || require_command stowage::all
}

test_all_works_from_cmake_after_relocation() {
    install_all_and_move "moved prefix"
    cmake -S "$consumer" -B user -DCMAKE_PREFIX_PATH="$work_directory/moved prefix"
    cmake --build user --target plain
    expect_tracked user/plain
}

test_all_works_from_pkg_config_with_each_linker() {
    local flags linker
    install_all_and_move moved
    read -ra flags < <(PKG_CONFIG_PATH=$work_directory/moved/$libdir/pkgconfig pkg-config --libs stowage-all)
    for linker in bfd gold lld; do
        command -v "ld.$linker" || continue
        "$CC" -g -ffunction-sections -fuse-ld=$linker -Wl,--as-needed,--gc-sections \
            "$consumer/plain.c" "${flags[@]}" -o plain
        expect_tracked ./plain
    done
    expect_tracked moved/bin/stowage run ./plain
    # A second copy of the library must not be loaded in addition to the linked one.
    expect_tracked "$build/bin/stowage" run ./plain
}

test_cpack_archive_works_after_unpacking() {
    cpack --config "$build/CPackConfig.cmake" -B archive
    mkdir unpacked
    tar -xzf archive/stowage-"$version"-*.tar.gz -C unpacked --strip-components 1
    expect_found_in "$work_directory/unpacked"
}

test_install_contains_no_source_or_build_path() {
    local file
    install_and_move moved
    ! grep -rIF -e "$project" -e "$build" -e "$work_directory" moved || fail "an installed file contains an absolute path"
    while read -r file; do
        ! read_dynamic_tag "$file" 'R[UN]*PATH' 2>/dev/null | grep -F -e "$project" -e "$build" ||
            fail "$file has that rpath"
    done < <(find moved -type f \( -name '*.so*' -o -executable \))
}

test_fetch_content_builds_no_tests_or_examples() {
    require_command git
    mkdir repository
    cp -r "$project"/{CMakeLists.txt,include,src,spaces,tools,tests} repository
    export GIT_CONFIG_GLOBAL=/dev/null
    git -C repository init -q -b main
    git -C repository add -A
    git -C repository -c user.name=test -c user.email=test@example.invalid commit -qm snapshot

    local omp=(-DSTOWAGE_OMP=OFF)
    [[ -z $clang ]] || omp=(-DSTOWAGE_OMP_CLANG="$clang")
    cmake -S "$consumer" -B user -DREPOSITORY="file://$work_directory/repository" -DCMAKE_C_FLAGS=-O0 \
        "${omp[@]}"
    cmake --build user --parallel 2 --target consumer
    expect_runs_from user/consumer "$work_directory/user/_deps/stowage-build/lib"

    expect_line "$(ctest --test-dir user -N)" "Total Tests: 0"
    for part in tests tools/examples tools/benchmarks; do
        [[ ! -e user/_deps/stowage-build/$part ]] || fail "$part was configured"
    done
}

test_builds_without_check_or_clang() {
    local output
    output=$(PKG_CONFIG_PATH='' PKG_CONFIG_LIBDIR=$work_directory cmake -S "$project" -B bare \
        -DBUILD_TESTING=OFF -DSTOWAGE_OMP_CLANG=absent-clang -DCMAKE_C_FLAGS=-O0 \
        -DCMAKE_Fortran_COMPILER=NOTFOUND -DSTOWAGE_PETSC=OFF)
    expect_match "$output" 'fortran +not built: no Fortran compiler'
    expect_match "$output" 'petsc +not built: STOWAGE_PETSC is off'
    expect_match "$output" 'host +built'
    expect_match "$output" 'omp +not built: no clang found'
    [[ ! -e bare/tests ]] || fail "the tests were configured"

    cmake --build bare --parallel 2 --target stowage
    link_consumer "$work_directory/bare/lib"
    expect_line "$(./consumer host)" "Stowage $version on host"
    expect_match "$(./consumer omp:0)" '^STOW_ERR_UNAVAILABLE: .*omp'
}

test_omp_errors_include_cause() {
    require_command "${clang:-the omp space}"
    link_consumer "$build/lib"
    expect_match "$(./consumer omp:99)" '^STOW_ERR_UNAVAILABLE: .*no OpenMP device 99'
    expect_match "$(OMP_DEFAULT_DEVICE=99 ./consumer omp)" '^STOW_ERR_UNAVAILABLE: .*device 99'
    expect_match "$(OMP_TARGET_OFFLOAD=Disabled ./consumer omp:0)" \
        '^STOW_ERR_UNAVAILABLE: .*OMP_TARGET_OFFLOAD'
}

test_plain_configure_optimises_and_reports_missing_dependencies() {
    local output
    output=$(CFLAGS='' PKG_CONFIG_PATH='' PKG_CONFIG_LIBDIR=$work_directory cmake -S "$project" -B plain \
        -DSTOWAGE_OMP_CLANG=false -DCMAKE_EXPORT_COMPILE_COMMANDS=ON)
    expect_match "$output" 'omp +not built: .*false cannot link a target region'
    expect_match "$output" 'tests +not built: .*Check'
    expect_match "$(cat plain/compile_commands.json)" ' -O2 .*/spaces/host\.c'
}

test_configure_rejects_old_compiler() {
    local output
    require_command gcc-12
    ! output=$(CC=gcc-12 cmake -S "$project" -B old 2>&1) || fail "GCC 12 was accepted"
    expect_match "$output" 'needs GCC 16 or clang 22'
}

test_library_has_soname_and_needs_only_libc() {
    expect_line "$(read_dynamic_tag "$library" SONAME)" libstowage.so.1
    expect_match "$(readelf -d "$library")" NODELETE
    expect_line "$(read_dynamic_tag "$library" NEEDED)" libc.so.6
    # Before 2.34, glibc had separate libdl and libpthread.
    ! read_dynamic_tag "$library" NEEDED | grep -vE '^(lib(c|dl|pthread)\.so|ld-linux|ld64)' ||
        fail "the library needs more than libc"
}

test_library_exports_match_headers() {
    local exported declared
    exported=$(nm -D --defined-only "$library" | awk '{ print $3 }' | sort)
    ! grep -vE '^(stow|stowage_private)_' <<<"$exported" || fail "the symbols above must not be exported"
    declared=$(grep -h '^STOW_API' "$project"/include/stowage/*.h |
        sed -nE 's/^[^(]*\b(stow_\w+)\(.*/\1/p' | sort -u)
    expect_line "$declared" stow_alloc
    ! comm -13 <(echo "$exported") <(echo "$declared") | grep . || fail "the functions above are declared but not exported"
}

# check_headers COMPILER FLAG...: compiles each public header alone, and included twice, without warnings.
check_headers() {
    local header headers=("$project"/include/stowage/*.h)
    [[ $* != *c++17* ]] || headers+=("$project"/include/stowage/*.hpp)
    for header in "${headers[@]##*/}"; do
        printf '#include <stowage/%s>\n' "$header" "$header" >"$header.c"
    done
    "$@" -Wall -Wextra -Wpedantic -Werror -fsyntax-only -I"$project/include" ./*.c
}

test_headers_compile_as_c11_and_cxx17() {
    require_command "${CXX:-c++}"
    check_headers "$CC" -x c -std=c11
    check_headers "${CXX:-c++}" -x c++ -std=c++17
}

test_headers_compile_with_clang() {
    require_command "${clang:-clang for the omp space}"
    check_headers "$clang" -x c -std=c11
    check_headers "$clang" -x c++ -std=c++17
}

# nvcc is slow to start, so all the headers share one translation unit.
test_headers_compile_with_nvcc() {
    require_command "${nvcc:-a working nvcc}"
    (cd "$project/include" && printf '#include <%s>\n' stowage/*) >headers.cu
    "$nvcc" -std=c++17 -Werror all-warnings -Xcompiler=-Wall,-Wextra,-Werror -I"$project/include" -c headers.cu
}

if [[ $1 == --list ]]; then
    compgen -A function test_
else
    "$1"
fi

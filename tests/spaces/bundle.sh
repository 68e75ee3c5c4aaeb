#!/usr/bin/env bash
# Usage: bundle.sh SOURCE_DIRECTORY
# Tests the verdicts of tools/gpu/run, with mock programs in place of the bundle's.
# shellcheck disable=SC2016 # The mocks expand their own variables.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir bin
cp "$1/tools/gpu/run" .
cp -r "$1/tests/spaces/cases" .
echo "cuda built" >build.txt

create_mock() {
    printf '#!/usr/bin/env bash\n%s\n' "$2" >"bin/$1"
    chmod +x "bin/$1"
}

create_mock bench-cuda 'echo "${TARGET:-met}"; exit "${PROBE_STATUS:-0}"'
create_mock test-every-space 'echo "${SUITE:-Passed}"'
create_mock stowage-heat 'printf "heat with %s\nmatches\n" "${LOOPS:-CUDA kernels}"'
create_mock stowage 'echo "cuda:0 ${CUDA:-unavailable}; orphan at unconverted.cu:${LINE:-}"; exit "${RUN_STATUS:-1}"'
create_mock compute-sanitizer '[[ ${*: -1} == overflow && ! ${MISS_OVERFLOW:-} ]] || exit 0
echo "Invalid __global__ write"; exit 9'

# expect_result STATUS REGEX PATTERN [VARIABLE=VALUE...]
# The checks that match PATTERN must exit with STATUS, and the results file must match REGEX.
expect_result() {
    local status=0
    env "${@:4}" ./run results.txt "$3" >/dev/null || status=$?
    [[ $status == "$1" ]] && grep -qE "$2" results.txt && return
    cat results.txt
    echo "${*:3}: expected status $1 and /$2/; the status was $status"
    exit 1
}

leak_line=$(grep -n '/\* DEVICE \*/' cases/unconverted.cu | cut -d: -f1)
expect_result 0 '^12 passed, 0 failed, 0 skipped' '^(sanitizer|solver|suite-cuda|benchmark-gpu)'
expect_result 1 '^FAIL sanitizer-overflow .*status 0, expected 9' ^sanitizer MISS_OVERFLOW=1
expect_result 1 '^FAIL suite-cuda .*unexpected' ^suite 'SUITE=Skipped cuda'
expect_result 1 '^FAIL solver-cuda .*missing' ^solver 'LOOPS=host loops'
expect_result 1 '^3 passed, 1 failed' '^(benchmark-gpu|solver)' TARGET=MISSED
expect_result 0 '^PASS case-orphan-device' orphan-device "LINE=$leak_line"
expect_result 1 '^FAIL case-orphan-device .*missing' orphan-device "LINE=${leak_line}0"
expect_result 1 '^FAIL case-orphan-device .*status 0' orphan-device "LINE=$leak_line" RUN_STATUS=0
expect_result 0 '^SKIP omp-solver' solver
expect_result 1 '^0 passed' no-such-check
expect_result 77 'nothing was run' . PROBE_STATUS=77
expect_result 1 '^FAIL cuda-runtime' ^suite-cuda PROBE_STATUS=77 CUDA=available RUN_STATUS=0
echo "cuda built, but without NVTX" >build.txt
expect_result 0 '^SKIP sanitizer-overflow' ^sanitizer MISS_OVERFLOW=1

#!/bin/sh
# Usage: openmp.sh CASE DRIVER_DIRECTORY PROGRAM [STOWAGE]
# Runs one of the builds of openmp.c and openmp_leak.c on the simulated driver.
set -eu
driver=$2 program=$3

# expect_warnings COUNT CAUSE SPACE...: the copies must succeed, with COUNT warnings that give CAUSE.
expect_warnings() {
    count=$1 cause=$2
    shift 2
    output=$("$program" "$@" 2>&1) || { echo "$output" && exit 1; }
    echo "$output"
    [ "$(echo "$output" | grep -c ' copied$')" = $# ]
    [ "$(echo "$output" | grep -c '^stowage:' || true)" = "$count" ]
    [ "$(echo "$output" | grep -c "memory on the CPU.*$cause" || true)" = "$count" ]
}

export LD_LIBRARY_PATH="$driver"
case $1 in
plugin)
    # The plugin's two devices come first, and allocate from the driver.
    expect_warnings 0 '' omp omp:1 cuda
    SIM_CAPACITY=1000000 "$program" omp 2>&1 | grep 'out of memory'
    SIM_INIT_ERROR=803 expect_warnings 1 'failed to start, with error 803' omp
    ;;
rejected)
    expect_warnings 1 'has not accepted' omp omp:1 omp
    SIM_INIT_ERROR=100 expect_warnings 0 '' omp device
    ;;
run)
    status=0
    output=$("$4" run --fail-on-leak "$program" 2>&1) || status=$?
    echo "$output"
    [ $status = 1 ]
    echo "$output" | grep -q '^devices: 2, then 2$'
    echo "$output" | grep -q ' in 1000 blocks .*(omp:0) at .*openmp_leak.c:'
    ;;
gcc)
    expect_warnings 1 'offloads with GCC' omp
    ;;
host)
    expect_warnings 0 '' omp device
    SIM_INIT_ERROR=803 expect_warnings 0 '' omp
    SIM_INIT_ERROR=803 expect_warnings 1 'failed to start, with error 803' device device
    SIM_INIT_ERROR=100 expect_warnings 0 '' device
    ;;
esac

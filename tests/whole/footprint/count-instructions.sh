#!/usr/bin/env bash
# Usage: count-instructions.sh PROGRAM WORKLOAD
# Prints the number of instructions in one iteration of WORKLOAD, including the loop overhead.
set -euo pipefail

count_instructions() {
    valgrind --tool=callgrind --callgrind-out-file=/dev/null "$@" 2>&1 >/dev/null |
        sed -n 's/.*Collected : //p'
}

# Subtracting a shorter run excludes the startup cost.
echo $((($(count_instructions "$@" 120000) - $(count_instructions "$@" 20000)) / 100000))

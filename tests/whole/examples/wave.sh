#!/usr/bin/env bash
# Usage: wave.sh STOWAGE
# Runs the Fortran example in the working directory. Checks its accuracy, and that it leaks only on request.
set -euo pipefail

expect_match() {
    grep -qE -- "$2" <<<"$1" && return
    echo "FAILED: no line matches /$2/ in: $1"
    exit 1
}

output=$(STOWAGE_LEAK_EXIT_CODE=9 ./wave)
expect_match "$output" '^largest error: [0-9.]+E-04$'
expect_match "$output" '33800 bytes in 1 block: "height"'
expect_match "$output" '31752 bytes in 1 block: "velocity"'

output=$(STOWAGE_RECORD=run.jsonl ./wave leak 2>&1)
expect_match "$output" '104000 bytes in 200 blocks: "snapshot" .* at .*wave\.f90:[0-9]'
expect_match "$output" 'all orphaned'
expect_match "$("$1" report run.jsonl)" '520 B.* step.*"snapshot"'

#!/usr/bin/env bash
# Runs the mixed-language example in the current directory. C, Fortran and C++ must share one block and leak nothing.
set -euo pipefail

output=$(STOWAGE_LEAK_EXIT_CODE=9 ./mixed)
echo "$output"
for pattern in '^step 3: peak 70$' '"temperature".* 3 ref.* main\.c:[0-9]' \
    '"peaks".* monitor\.cpp:[0-9]' '"padded".*(\+0x|smooth\.f90:[0-9])'; do
    grep -qE -- "$pattern" <<<"$output" || {
        echo "FAILED: no line matches /$pattern/"
        exit 1
    }
done

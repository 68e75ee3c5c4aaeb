"""Compares the instruction count of each checked benchmark kernel with that of its unchecked baseline.

Usage: instructions.py PROGRAM...
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

# Each row is (kernel, baseline, maximum ratio with gcc, maximum ratio with clang). A single check left in a stencil
# exceeds its limit. A span adds a comparison and a branch to a short loop body. The processor overlaps them, so for
# spans the instruction ratio is higher than the time ratio.
LIMITS = [
    ("square_loop", "square_raw", 1.25, 1.2),
    ("cube_loop", "cube_raw", 1.1, 1.1),
    ("wide_loop", "wide_raw", 1.2, 1.2),
    ("square_threads_loop", "square_threads_raw", 1.25, 1.2),
    ("cube_threads_loop", "cube_threads_raw", 1.15, 1.1),
    ("sparse_loop", "sparse_raw", 2.35, 3.4),
    ("sparse_stopping", "sparse_raw", 1.9, 2.45),
    ("rows_loop", "sparse_raw", 1.7, 2.1),
    ("rows_stopping", "sparse_raw", 1.5, 1.9),
    ("square_plain", "square_raw", 8.5, 11),
]


def count_instructions(program):
    """Runs every kernel of `program` once under Callgrind, and returns the instruction counts by kernel name."""
    with tempfile.TemporaryDirectory() as directory:
        names = subprocess.run(
            ["valgrind", "-q", "--tool=callgrind", "--dump-before=begin_count*",
             "--dump-before=end_count*", f"--callgrind-out-file={directory}/out", program, "each_once"],
            env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.PIPE,
            text=True).stdout.split()[:-1]
        return {name: int(re.search(r"^(?:summary|totals): (\d+)",
                                    Path(directory, f"out.{2 * index + 2}").read_text(), re.M)[1])
                for index, name in enumerate(names)}


def main():
    failed = False
    for program in sys.argv[1:]:
        counts = count_instructions(program)
        for name, raw, gcc_limit, clang_limit in LIMITS:
            max_ratio = clang_limit if "clang" in Path(program).name else gcc_limit
            ratio = counts[name] / counts[raw]
            failed |= ratio > max_ratio
            print(f"{Path(program).name} {name}: {counts[name]} instructions, {ratio:.2f} of raw"
                  + (f", MORE THAN {max_ratio}" if ratio > max_ratio else ""))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Compares the symbols that a shared library exports with a list of expected names."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

# Symbols that the toolchain adds, including C++ template instances, and symbols that only Stowage's libraries use.
IGNORED_SYMBOLS = re.compile(r"_init$|_fini$|_e?end$|_edata$|__bss_start$|__gcov|mangle_path$|\.omp_|"
                             r"__(start|stop)_|_Z|stowage_private_")

ADVICE = """"-" marks a missing symbol, and "+" an unexpected one. If the change is intended, update the list:
  STOW_UPDATE_EXPORTS=1 ctest --test-dir BUILD -R abi
A new public function also needs a row in tests/whole/faults/calls.c."""


def read_exports(nm_path, library_path):
    output = subprocess.check_output([nm_path, "-D", "--defined-only", library_path], text=True)
    names = (line.split()[-1] for line in output.splitlines())
    return {name for name in names if not IGNORED_SYMBOLS.match(name)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in "nm_path", "library_path", "list_path":
        parser.add_argument(argument, type=Path)
    options = parser.parse_args()
    actual = read_exports(options.nm_path, options.library_path)
    if os.environ.get("STOW_UPDATE_EXPORTS"):
        options.list_path.write_text("".join(f"{name}\n" for name in sorted(actual)))
    expected = set(options.list_path.read_text().split())
    if actual and actual == expected:
        return 0
    for name in sorted(actual ^ expected):
        print("+" if name in actual else "-", name)
    print(ADVICE)
    return 1


if __name__ == "__main__":
    sys.exit(main())

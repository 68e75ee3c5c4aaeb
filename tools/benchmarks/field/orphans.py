"""Compares the orphans that `stowage run` finds in real solvers with Valgrind's lost blocks.

The two tools observe separate runs, so bytes are compared per allocation site in the program, and in total for
the runtimes' blocks. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Container
from pathlib import Path
from xml.etree import ElementTree

from inputs import PROGRAMS, Program, make_environment

MIN_RECALL = 0.9
PAGE_SIZE = 4096
UNKNOWN_CALL = ("", 0)

# By default, libc frees its internal memory at exit only under Valgrind. That is disabled here.
VALGRIND = ["valgrind", "--undef-value-errors=no", "--leak-check=full", "--show-leak-kinds=all",
            "--run-libc-freeres=no", "--run-cxx-freeres=no", "--default-suppressions=no",
            "--keep-debuginfo=yes", "--child-silent-after-fork=yes", "--num-callers=40",
            "--xml=yes", "--xml-file=valgrind.xml"]


def make_call_key(module: str, address: int) -> tuple[str, int]:
    """Returns a key that depends on neither the module's load address nor its version suffix."""
    return os.path.basename(module).partition(".so")[0], address % PAGE_SIZE


def run_solver(program: Program, tool: list[str], directory: Path) -> None:
    subprocess.run([*tool, *program.command], cwd=directory, env=make_environment(), check=True,
                   stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def read_stowage_orphans(stowage: str, recording: Path) -> Counter[tuple[str, int]]:
    """Returns the orphaned bytes by call, with an entry for every call that has live blocks."""
    report = json.loads(subprocess.check_output([stowage, "report", "--json", "--all", recording]))
    if not report["orphans_judged"]:
        sys.exit(f"{report['command']}: orphans were not judged")
    found: Counter[tuple[str, int]] = Counter()
    for entry in report["live"]:
        site = re.fullmatch(r"(.+)\+0x([0-9a-f]+)", entry["site"] or "")
        found[make_call_key(site[1], int(site[2], 16)) if site else UNKNOWN_CALL] += entry["orphaned_bytes"]
    return found


def read_valgrind_leaks(path: Path, calls: Container[tuple[str, int]]) -> Counter[tuple[str, int]]:
    lost: Counter[tuple[str, int]] = Counter()
    for record in ElementTree.parse(path).iter("error"):
        if record.findtext("kind") not in ("Leak_DefinitelyLost", "Leak_IndirectlyLost"):
            continue
        stack = (make_call_key(frame.findtext("obj", ""), int(frame.findtext("ip", ""), 16))
                 for frame in record.iter("frame"))
        # Indirectly lost blocks also have separate records.
        direct = re.search(r"\(([\d,]+) direct", record.findtext("xwhat/text", ""))
        size = direct[1].replace(",", "") if direct else record.findtext("xwhat/leakedbytes", "")
        lost[next((call for call in stack if call in calls), UNKNOWN_CALL)] += int(size)
    return lost


def compare_leaks(program: Program, stowage: str, size: float) -> bool:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        program.write_input(directory, size)
        run_solver(program, [stowage, "run", "--quiet", "--record", "run.jsonl", "--"], directory)
        run_solver(program, VALGRIND, directory)
        orphans = read_stowage_orphans(stowage, directory / "run.jsonl")
        lost = read_valgrind_leaks(directory / "valgrind.xml", orphans)
    total_lost, found, extra = (sum(each.values()) for each in (lost, lost & orphans, orphans - lost))
    is_recall_low = found < MIN_RECALL * total_lost
    print(f"| {program.title} | {total_lost:,} | {found:,}{' MISSED' * is_recall_low} "
          f"| {extra:,}{' MISSED' * (extra > 0)} |", flush=True)
    return not is_recall_low and extra == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stowage", type=Path, help="the command")
    parser.add_argument("--size", type=float, default=0.02, help="of the inputs")
    options = parser.parse_args()
    if not shutil.which("valgrind"):
        sys.exit("valgrind is not installed")
    print("| Program | Bytes lost, by Valgrind | Of those, orphans | Other orphans |\n|---|--:|--:|--:|")
    are_targets_met = True
    for program in PROGRAMS.values():
        if shutil.which(program.command[0]):
            are_targets_met &= compare_leaks(program, str(options.stowage.resolve()), options.size)
        else:
            print(f"| {program.title} | not installed | | |")
    sys.exit(0 if are_targets_met else 1)


if __name__ == "__main__":
    main()

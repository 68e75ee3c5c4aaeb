"""Runs real solvers plain, under `stowage run` and under heaptrack, and prints a Markdown table."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from inputs import PROGRAMS, Program, make_environment

MAX_TIME_RATIO = 1.15
MAX_RSS_RATIO, MAX_EXTRA_MIB = 1.1, 16


@dataclass(frozen=True)
class Measurement:
    seconds: float  # Wall time, from the tool's start to the end of its report.
    cpu_seconds: float  # The total of all processes.
    peak_mib: float  # The peak RSS of the largest process.
    results: bytes  # A hash of the solver's results.


def measure_run(program: Program, tool: list[str], size: float) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        program.write_input(directory, size)
        with open(directory / "stdout", "w") as output, open(directory / "stderr", "w") as errors:
            start = time.monotonic()
            child = subprocess.Popen([*tool, *program.command], cwd=directory, env=make_environment(),
                                     stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.monotonic() - start
        if child.returncode != 0:
            sys.exit(f"{' '.join([*tool, *program.command])} failed:\n"
                     f"{(directory / 'stderr').read_text(errors='replace')}")
        results = program.hash_results(directory)
    if not results:
        sys.exit(f"{program.title} printed no results")
    return Measurement(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, results)


def select_best(measurements: list[Measurement]) -> Measurement:
    """Takes the minimum times, because other load on the machine can only add time."""
    return Measurement(min(each.seconds for each in measurements),
                       min(each.cpu_seconds for each in measurements),
                       max(each.peak_mib for each in measurements), measurements[0].results)


def find_tools(stowage: Path) -> dict[str, list[str]]:
    tools: dict[str, list[str]] = {"plain": [], "stowage run": [str(stowage.resolve()), "run", "--"]}
    # If its viewer is installed, heaptrack opens it and blocks.
    if shutil.which("heaptrack") and not shutil.which("heaptrack_gui"):
        tools["heaptrack"] = ["heaptrack"]
    return tools


def print_row(*cells: str) -> None:
    print(f"| {cells[0]:16} | {cells[1]:11} | " + " | ".join(f"{c:>11}" for c in cells[2:]) + " |", flush=True)


def compare_tools(program: Program, commands: dict[str, list[str]], rounds: int, size: float) -> None:
    measurements: dict[str, list[Measurement]] = {name: [] for name in commands}
    for round_index in range(rounds):
        for name in reversed(commands) if round_index % 2 else commands:
            # heaptrack is so much slower that one round is enough.
            if name != "heaptrack" or round_index == 0:
                measurements[name].append(measure_run(program, commands[name], size))
    plain = select_best(measurements["plain"])
    for name, runs in measurements.items():
        best, has_targets = select_best(runs), name == "stowage run"
        is_slow = has_targets and best.seconds > MAX_TIME_RATIO * plain.seconds
        is_large = has_targets and best.peak_mib > MAX_RSS_RATIO * plain.peak_mib + MAX_EXTRA_MIB
        is_identical = all(each.results == plain.results for each in runs)
        print_row(program.title, name, f"{best.seconds:.2f}",
                  f"{best.seconds / plain.seconds:.2f}" + " MISSED" * is_slow,
                  f"{best.cpu_seconds / plain.cpu_seconds:.2f}",
                  f"{best.peak_mib:.1f}" + " MISSED" * is_large, "same" if is_identical else "DIFFERS")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench --field", description=__doc__)
    parser.add_argument("stowage", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", default="", metavar="PATTERN")
    parser.add_argument("--size", type=float, default=1, help="of the inputs; 1 takes a second or two")
    options = parser.parse_args()
    programs = [program for name, program in PROGRAMS.items()
                if options.only.lower() in f"{name} {program.title}".lower()]
    if not programs:
        parser.error(f"no program's name contains {options.only!r}")
    if not options.size > 0:
        parser.error("the size must be above 0")

    print()
    print_row("Program", "Under", "Seconds", "x plain", "CPU x plain", "Peak MiB", "Output")
    print_row("---", "---", *["--:"] * 5)
    for program in programs:
        if shutil.which(program.command[0]):
            compare_tools(program, find_tools(options.stowage), options.rounds, options.size)
        else:
            print_row(program.title, "not installed", *[""] * 5)


if __name__ == "__main__":
    main()

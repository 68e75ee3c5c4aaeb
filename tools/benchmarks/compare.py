"""Runs the benchmark programs in alternating rounds, and prints medians as Markdown tables."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rows import COLUMNS, ALLOCATOR_ROWS, SECTIONS, Row, Run

Samples = dict[Run, list[float]]


def get_child_cpu_nanoseconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) * 1e9


def measure_run(build: Path, run: Run) -> float:
    """Executes `run` against the installed library, with no Stowage settings except those in `run.environment`."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("STOWAGE_")}
    environment.update(run.environment, LD_LIBRARY_PATH=str(build / "prefix/lib"))
    start = get_child_cpu_nanoseconds()
    with tempfile.TemporaryDirectory() as directory:
        process = subprocess.run([str(build / run.program), *run.arguments], env=environment,
                                 cwd=directory, capture_output=True, text=True, check=False)
    if process.returncode != 0:
        sys.exit(f"{run.program} {' '.join(run.arguments)} failed:\n{process.stderr}")
    return get_child_cpu_nanoseconds() - start if run.is_timed else float(process.stdout)


def collect_samples(build: Path, row: Row, rounds: int) -> Samples:
    """Alternates the order of the runs, so that drift biases none of them. Memory rows need only one round."""
    runs = dict.fromkeys([*row.runs.values(), *row.baselines.values()])
    samples: Samples = {run: [] for run in runs if (build / run.program).exists()}
    for round_index in range(rounds if row.unit == "ns" else 1):
        for run in reversed(samples) if round_index % 2 else samples:
            samples[run].append(measure_run(build, run))
    return samples


def compute_medians(row: Row, samples: Samples) -> dict[str, float]:
    result = {}
    for column, run in row.runs.items():
        baseline = row.baselines.get(column)
        if run in samples and not baseline:
            result[column] = statistics.median(samples[run])
        elif run in samples and baseline in samples:
            result[column] = statistics.median(
                value / reference for value, reference in zip(samples[run], samples[baseline]))
    return result


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def format_duration(nanoseconds: float) -> str:
    for unit, size in (("ms", 1e6), ("µs", 1e3)):
        if nanoseconds >= size:
            return f"{format_number(nanoseconds / size)} {unit}"
    return f"{format_number(nanoseconds)} ns"


def format_row(row: Row, samples: Samples, columns: list[str]) -> list[str]:
    medians = compute_medians(row, samples)
    values = [format_number(medians[c]) if c in medians else "not built" if c in row.runs else ""
              for c in columns]
    target = "" if row.target is None else f"{row.target:g}"
    if row.target is not None and max(medians.get("stowage", 0), medians.get("run", 0)) > row.target:
        target += " MISSED"
    stowage_samples = samples.get(row.runs["stowage"])
    if not row.baselines:
        return [f"{row.name} ({row.unit})", *values, target, ""]
    return [row.name, *values, target,
            format_duration(statistics.median(stowage_samples)) if stowage_samples and row.unit == "ns" else ""]


def print_row(values: list[str]) -> None:
    print(f"| {values[0]:54} | " + " | ".join(f"{v:>10}" for v in values[1:]) + " |", flush=True)


def draw_chart(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row.name for row in ALLOCATOR_ROWS[:4] if row.name in results]
    figure = Figure(figsize=(9, 1.2 * len(rows) + 0.6), layout="constrained")
    for name, (axes,) in zip(rows, figure.subplots(len(rows), squeeze=False)):
        medians = dict(sorted(results[name].items(), key=lambda item: -item[1]))
        bars = axes.barh(list(medians), list(medians.values()),
                         color=["#1f6feb" if each == "stowage" else "#b0b7bf" for each in medians])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Time as a multiple of glibc's; shorter is better", fontsize=10)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", default="", metavar="PATTERN")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()

    results = {}
    for title, section_rows in SECTIONS.items():
        rows = [row for row in section_rows if options.only.lower() in row.name.lower()]
        columns = [each for each in COLUMNS if any(each in row.runs for row in rows)]
        if rows:
            print()
            print_row([title, *columns, "at most", "its time"])
            print_row(["---"] + ["--:"] * (len(columns) + 2))
        for row in rows:
            samples = collect_samples(options.build, row, options.rounds)
            results[row.name] = compute_medians(row, samples)
            print_row(format_row(row, samples, columns))
    if not results:
        parser.error(f"no row's name contains {options.only!r}")
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()

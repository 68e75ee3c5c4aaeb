"""Records real solvers with and without induced growth, and prints the growth test's verdicts.

Each recording is also judged after truncation, as if the job had been killed. With LAMMPS 20220106, Quantum ESPRESSO
6.7, gmsh 4.8.4 and CalculiX 2.20, both false positives were truncated runs without steps that were still building
their data. Both false negatives were truncated runs that had leaked a few KiB over many sites. The leaks are random,
so those rows vary between runs.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from inputs import (PROGRAMS, make_block_input, make_cantilever_input, make_environment, make_melt_input,
                    make_silicon_input)

TRUNCATION_FRACTION = 0.7  # The fraction of the run's time at which a copy of each recording is truncated.


def replace_required(text: str, old: str, new: str) -> str:
    assert old in text
    return text.replace(old, new)


def make_melt_loop(commands: str) -> str:
    """150 short runs, with `commands` before each. `$i` is the round."""
    loop = f"variable i loop 150\nlabel round\n{commands}\nrun 10\nnext i\njump SELF round"
    return replace_required(make_melt_input(0.5), "run 300", loop)


def make_gmsh_loop(commands: str) -> str:
    return f"{make_block_input(0.05)}For i In {{1:40}}\nMesh 3;\n{commands}\nDelete Meshes;\nEndFor\n"


LONG_MELT = replace_required(make_melt_input(0.5), "run 300", "run 2000")
ROUNDS = make_melt_loop("fix f$i all store/state 0 x y z\nrun 0\nunfix f$i")
DYNAMICS = replace_required(make_silicon_input(0.3), "nstep=6", "nstep=30")
FIELD = replace_required(replace_required(make_silicon_input(3), "'md'", "'scf'"),
                         "conv_thr=1e-8", "conv_thr=1e-13, mixing_beta=0.1")
INCREMENTS = replace_required(make_cantilever_input(0.3), "*STATIC\n0.5, 1", "*STATIC, DIRECT\n0.04, 1")
REMESHING = make_gmsh_loop("")

# A function that each program calls about once in a step, or in an iteration of its solver.
STEP_ON = {"lammps": "_ZN9LAMMPS_NS8Neighbor6decideEv", "espresso": "dfftw_execute_dft_",
           "calculix": "FrontMtx_new"}


@dataclass(frozen=True)
class Scenario:
    program: str
    title: str
    input_text: str
    is_growth_expected: bool
    leak_period: int = 0


SCENARIOS = [
    Scenario("lammps", "one long run", LONG_MELT, False),
    Scenario("lammps", "a fix made and removed in each round", ROUNDS, False),
    Scenario("lammps", "the fix is never removed", make_melt_loop("fix f$i all store/state 0 x y z"), True),
    Scenario("lammps", "a new variable in each round", make_melt_loop("variable v$i equal temp*$i"), True),
    Scenario("lammps", "1 free in 100 lost", ROUNDS, True, 100),
    Scenario("espresso", "one self-consistent field", FIELD, False),
    Scenario("espresso", "dynamics, which keeps every step", DYNAMICS, True),
    Scenario("espresso", "1 free in 1,000 lost", FIELD, True, 1000),
    Scenario("gmsh", "one mesh", make_block_input(2), False),
    Scenario("gmsh", "meshed 40 times, which orphans blocks", REMESHING, True),
    Scenario("gmsh", "a view of each mesh is kept", make_gmsh_loop("Plugin(NewView).Run;"), True),
    Scenario("gmsh", "1 free in 1,000 lost", REMESHING, True, 1000),
    Scenario("calculix", "25 increments", INCREMENTS, False),
    Scenario("calculix", "1 free in 1,000 lost", INCREMENTS, True, 1000),
]


def record_scenario(stowage: Path, scenario: Scenario, step_on: str | None, path: Path) -> None:
    program = PROGRAMS[scenario.program]
    # lossy.so's free must precede Stowage's.
    lossy = ["sh", "-c", 'LD_PRELOAD="$0:$LD_PRELOAD" exec "$@"', str(path.parent / "lossy.so")]
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / program.input_name).write_text(scenario.input_text)
        subprocess.run([str(stowage), "run", "--quiet", "--record", str(path),
                        *(["--step-on", step_on] if step_on else []), "--",
                        *(lossy if scenario.leak_period else []), *program.command],
                       cwd=directory, env=make_environment(LEAK_PERIOD=str(scenario.leak_period)), check=True,
                       stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def truncate_recording(recording: str) -> str:
    samples = list(re.finditer(r'^\{"type": ?"sample".*?"ms": ?(\d+)', recording, re.MULTILINE))
    last_ms = TRUNCATION_FRACTION * int(samples[-1][1])
    return recording[:next(sample.start() for sample in samples if int(sample[1]) > last_ms)]


def summarize_growth(stowage: Path, recording: str) -> str:
    """Lists each trend of the program's series, with the KiB that they gained."""
    report = json.loads(subprocess.run([str(stowage), "report", "--json", "-"], input=recording, text=True,
                                       check=True, stdout=subprocess.PIPE).stdout)
    trends = []
    for trend in "growing", "rising", "rose":
        gains = [each["gained_bytes"] for each in report[trend] if each["origin"] == "program"]
        if gains:
            trends.append(f"{trend} {sum(gains) / 1024:,.0f}")
    return ", ".join(trends) or ("none" if report["growth_judged"] else "too short")


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def evaluate_scenario(stowage: Path, scenario: Scenario, directory: Path) -> None:
    cells = []
    for step_on in STEP_ON.get(scenario.program, ""), None:
        if step_on == "":
            cells += ["", ""]
            continue
        path = directory / re.sub(r"\W+", "-", f"{scenario.program} {scenario.title} {'steps' if step_on else 'time'}")
        if not path.exists():
            record_scenario(stowage, scenario, step_on, path)
        recording = path.read_text()
        cells += [summarize_growth(stowage, recording), summarize_growth(stowage, truncate_recording(recording))]
    print_row(f"{PROGRAMS[scenario.program].title}: {scenario.title}",
              "yes" if scenario.is_growth_expected else "no", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stowage", type=Path)
    parser.add_argument("--only", default="", metavar="PATTERN")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="for the recordings, which are then reused")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.keep or Path(temporary_directory)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", str(directory / "lossy.so"),
                        str(Path(__file__).with_name("lossy.c"))], check=True)
        print_row("Run", "Grows", "By steps", "and killed", "By time", "and killed")
        print_row(*["---"] * 6)
        for scenario in SCENARIOS:
            if options.only.lower() not in f"{scenario.program} {scenario.title}".lower():
                continue
            if shutil.which(PROGRAMS[scenario.program].command[0]):
                evaluate_scenario(options.stowage.resolve(), scenario, directory)
            else:
                print_row(f"{PROGRAMS[scenario.program].title}: not installed", *[""] * 5)


if __name__ == "__main__":
    main()

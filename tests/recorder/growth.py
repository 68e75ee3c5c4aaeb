"""Records seeded families of runs, and counts the false negatives and false positives of `stowage report`.

The families were written together with the detection method, so they are not an independent benchmark. For the
full-size runs, from the build directory:

    python3 ../tests/recorder/growth.py tests/recorder/longruns-families bin/stowage --members 100 --rounds 5 --seed 300

and the same with `--members 20 --steps 100000 --seed 400`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Noise under the same label, or random timing, makes the onset of these leaks imprecise.
NOISY_ONSET = {"under-temporaries", "under-noise", "under-buffer", "at-random", "slowing-under-noise"}
# These families can grow for many steps, during which they are indistinguishable from a leak.
AMBIGUOUS = {"cache-of-random-keys", "uneven-buffer", "random-walk"}
# These families have no constant rate to compare with.
VARIABLE_RATE = {"slowing", "slowing-under-noise"}


def capture_output(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def evaluate_family(options, family, directory):
    """Returns whether `family` leaks, the number of wrong verdicts, the number of `rising` verdicts, and the sorted
    errors of the onsets and of the rates."""
    wrong_count, rising_count, onsets, rates = 0, 0, [], []
    for seed in range(options.seed, options.seed + options.rounds):
        path = str(Path(directory) / "run.jsonl")
        expected = capture_output(options.families, family, str(options.steps), str(options.members), str(seed),
                       env={**os.environ, "STOWAGE_RECORD": path, "STOWAGE_LEAKS": "off"})
        report = json.loads(capture_output(options.stowage, "report", "--json", path))
        for site, onset, rate in map(str.split, expected.splitlines()):
            leaks = onset != "-1"
            found = [each for each in report["growing"] if each["site"] == site]
            rising_count += not found and any(each["site"] == site for each in report["rising"])
            label = None if family == "unique-labels" else "member " + site.split(":")[1]
            if [each["label"] for each in found] != ([label] if leaks else []):
                wrong_count += 1
            elif leaks:
                onsets.append(abs(found[0]["since_step"] - int(onset)))
                if family not in VARIABLE_RATE:
                    rates.append(abs(found[0]["bytes_per_step"] / int(rate) - 1))
    return leaks, wrong_count, rising_count, sorted(onsets), sorted(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families")
    parser.add_argument("stowage")
    for name, default in ("steps", 1000), ("members", 40), ("rounds", 1), ("seed", 1):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", nargs="+", metavar="FAMILY")
    options = parser.parse_args()
    runs, allowed = options.members * options.rounds, max(5, options.steps // 100 * (options.steps > 1000))
    failures = []
    with tempfile.TemporaryDirectory() as directory:
        for family in options.only or capture_output(options.families).split():
            leaks, wrong_count, rising_count, onsets, rates = evaluate_family(options, family, directory)
            line = f"{family:22} {wrong_count:4} of {runs} {'missed' if leaks else 'false alarms'}"
            line += f"; {rising_count} still rising" if rising_count else ""
            late_count = sum(error > allowed for error in onsets)
            if onsets:
                line += f"; onset out by over {allowed} in {late_count}, at worst {onsets[-1]}"
            if rates:
                line += f"; rate out by at worst {rates[-1]:.1%}"
            print(line, flush=True)
            exact = family not in NOISY_ONSET | AMBIGUOUS
            max_wrong = 0 if exact else runs / 10
            max_late = 0 if exact else runs / 4
            if wrong_count > max_wrong or late_count > max_late or (exact and rates and rates[-1] > 0.05):
                failures.append(family)
    return f"worse than documented: {', '.join(failures)}" if failures else 0


if __name__ == "__main__":
    sys.exit(main())

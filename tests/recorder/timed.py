"""Counts wrong growth verdicts on simulated recordings whose verdict depends on time or on RSS.

Real sample times would depend on the machine's load, so this script simulates the recorder's sampling. The families
were written together with the detection method, so they are not an independent benchmark. For the full-size run, from
the build directory:

    python3 ../tests/recorder/timed.py bin/stowage --members 500 --seed 300
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

MIB = 1 << 20
FAMILIES = {}


def register_family(function):
    FAMILIES[function.__name__.removeprefix("simulate_").replace("_", "-")] = function


def get_elapsed_between(ms, start, end=float("inf")):
    return max(min(ms, end) - start, 0)


class Run:
    """A simulated run. `live_bytes`, `pool` and `outside` map a time in milliseconds to a size in bytes."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.uniform = self.random.uniform
        self.length = 3000 * 20 ** self.uniform(0, 1)
        self.rate = self.uniform(10, 10000)
        self.base = self.random.choice([0, self.uniform(0.1, 10) * self.rate * self.length])
        self.steps = []  # The end time of each step.
        self.live_bytes = self.pool = self.outside = lambda ms: 0
        self.final_bytes = None  # Live bytes at exit, or None if the run was killed.
        self.onset, self.key = None, "growing"

    def pick_time(self, min_fraction, max_fraction):
        return self.uniform(min_fraction, max_fraction) * self.length

    def step_until(self, end, count=None):
        count = count or self.random.randrange(10, 200)
        self.steps = [end * (step + 1) / count for step in range(count)]
        return end

    def grow_linearly(self, start, end=float("inf")):
        self.live_bytes = lambda ms: self.base + self.rate * get_elapsed_between(ms, start, end)
        return start

    def get_sample_times(self):
        ticks = [2]
        while (ms := ticks[-1] + min(max(ticks[-1] / 32, 2), 250) * self.uniform(1, 1.2)) < self.length:
            ticks.append(ms)
        return sorted([(ms, "time") for ms in ticks] + [(ms, "step") for ms in self.steps])

    def generate_lines(self):
        def make_sample(at, ms, live_bytes):
            pool = int(self.pool(ms)) // (4 * MIB) * 4 * MIB
            return {"type": "sample", "at": at, "step": step, "ms": int(ms), "live": [[0, int(live_bytes), 1]],
                    "reserved_bytes": pool, "resident_bytes": pool + 20 * MIB + int(self.outside(ms))}

        yield {"type": "stowage", "version": 1, "kind": "recording"}
        yield {"type": "series", "id": 0, "space": "host", "label": "member", "site": "family.c:1"}
        step = 0
        for ms, at in self.get_sample_times():
            yield make_sample(at, ms, self.live_bytes(ms))
            step += at == "step"
        if self.final_bytes is not None:
            yield make_sample("exit", self.length, self.final_bytes)
            yield {"type": "end", "step": step, "ms": int(self.length)}


@register_family
def simulate_built_and_freed(run):
    run.grow_linearly(0, run.pick_time(0.85, 1))
    run.final_bytes = run.random.choice([0, run.base])


@register_family
def simulate_short_and_never_freed(run):
    run.length = run.uniform(600, 1900)
    run.grow_linearly(0)
    run.final_bytes = run.live_bytes(run.length)


@register_family
def simulate_output_that_is_freed(run):
    run.grow_linearly(run.step_until(run.pick_time(0.1, 0.95)))
    run.final_bytes = run.random.choice([0, run.base])


@register_family
def simulate_output_that_is_kept(run):
    run.grow_linearly(run.step_until(run.pick_time(0.55, 0.95)))
    run.final_bytes = run.live_bytes(run.length)


@register_family
def simulate_killed_in_output(run):
    run.grow_linearly(run.step_until(run.pick_time(0.8, 0.95)))


@register_family
def simulate_killed_in_a_long_step(run):
    """The last step is as long as an earlier step, which also filled a buffer."""
    start = run.step_until(run.pick_time(0.1, 0.2))
    pause = (run.length - 2 * start) / 2
    run.steps += [start + pause + ms for ms in run.steps]
    run.live_bytes = lambda ms: run.base + run.rate * (get_elapsed_between(ms, start) * (ms < start + pause) +
                                                       get_elapsed_between(ms, run.steps[-1]))


@register_family
def simulate_records_of_tracked_growth(run):
    run.step_until(run.length, run.random.choice([1, 300]))
    start, gain, ratio = run.pick_time(0, 0.5), run.uniform(30, 500) * MIB, run.uniform(0.2, 0.7)
    run.pool = lambda ms: gain * get_elapsed_between(ms, start) / (run.length - start)
    run.outside = lambda ms: ratio * run.pool(ms)


@register_family
def simulate_stepless_and_killed(run):
    run.onset = run.grow_linearly(run.pick_time(0, 0.5))


@register_family
def simulate_stepless_to_the_exit(run):
    run.onset = run.grow_linearly(run.pick_time(0, 0.5))
    run.final_bytes = run.live_bytes(run.length) - run.random.choice([0, run.base])


@register_family
def simulate_container_freed_at_the_exit(run):
    run.length = run.uniform(3, 60) * 60000
    run.onset = run.grow_linearly(run.pick_time(0, 0.5))
    run.final_bytes = 0


@register_family
def simulate_stuck_in_a_step(run):
    run.onset = run.grow_linearly(run.step_until(run.pick_time(0.01, 0.6)))


@register_family
def simulate_stuck_late_in_a_long_run(run):
    run.length = run.uniform(50, 60) * 60000
    run.onset = run.grow_linearly(run.step_until(run.length - run.uniform(10.5, 12) * 60000))


@register_family
def simulate_stuck_after_a_smaller_leak(run):
    run.onset = run.step_until(run.pick_time(0.01, 0.6))
    run.live_bytes = lambda ms: run.base + run.rate * (ms / 10 + get_elapsed_between(ms, run.onset))


@register_family
def simulate_steps_only_in_set_up(run):
    run.onset = run.grow_linearly(run.step_until(run.pick_time(0.01, 0.3)) + run.pick_time(0, 0.2))
    run.final_bytes = run.live_bytes(run.length)


@register_family
def simulate_untracked_beside_a_mesh(run):
    """The mesh is larger than the leak. It is read at the start, and may be refined once."""
    run.step_until(run.length, run.random.choice([1, 300]))
    run.key, run.onset = "untracked", run.random.choice([0, run.pick_time(0.05, 0.5)])
    gain, read, refined = run.uniform(20, 200) * MIB, run.pick_time(0.01, 0.04), run.pick_time(0.1, 1.5)
    run.pool = lambda ms: 300 * MIB * ((ms > read) + (ms > refined))
    run.outside = lambda ms: gain * get_elapsed_between(ms, run.onset) / (run.length - run.onset)


def evaluate_family(stowage, configure, seeds, path):
    """Returns whether the family leaks, the number of wrong verdicts, and the onset errors as fractions of the run."""
    wrong_count, onsets = 0, []
    for seed in seeds:
        run = Run(seed)
        configure(run)
        path.write_text("\n".join(map(json.dumps, run.generate_lines())))
        report = json.loads(subprocess.run([stowage, "report", "--json", path], check=True,
                                           stdout=subprocess.PIPE).stdout)
        found = [("growing", each) for each in report["growing"]]
        found += [("untracked", report["untracked"])] if report.get("untracked") else []
        if [(key, each["ranks"]) for key, each in found] != ([] if run.onset is None else [(run.key, 1)]):
            wrong_count += 1
        elif found:
            onsets.append(abs(found[0][1]["since_seconds"] * 1000 - run.onset) / run.length)
    return run.onset is not None, wrong_count, onsets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stowage")
    parser.add_argument("--members", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", metavar="FAMILY", choices=FAMILIES)
    options = parser.parse_args()
    seeds, failures = range(options.seed, options.seed + options.members), []
    with tempfile.TemporaryDirectory() as directory:
        for name in options.only or FAMILIES:
            path = Path(directory) / "run.jsonl"
            leaks, wrong_count, onsets = evaluate_family(options.stowage, FAMILIES[name], seeds, path)
            line = f"{name:26} {wrong_count:4} of {len(seeds)} {'missed' if leaks else 'false alarms'}"
            print(line + (f"; onset out by at worst {max(onsets):.1%} of the run" if onsets else ""), flush=True)
            if wrong_count > len(seeds) / 50 or max(onsets, default=0) > 0.05:
                failures.append(name)
    return f"worse than documented: {', '.join(failures)}" if failures else 0


if __name__ == "__main__":
    sys.exit(main())

"""Writes synthetic recordings, in which a test knows every value."""

import json
from pathlib import Path

from harness import MIB

STEP_COUNT = 200
STEP_MS = 50


def make_linear(rate):
    """Returns a series that gains one block of `rate` bytes in each step."""
    return lambda step: (rate * (step + 1), step + 1)


def make_constant(size):
    return lambda step: (size, 1)


def write_lines(path, lines):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_recording(
    series,
    path="run.jsonl",
    *,
    resident=lambda step: 100 * MIB,
    without_steps=False,
    freed_at_exit=False,
    ended=True,
    lines=(),
    steps=STEP_COUNT,
    **header,
):
    """`series` maps "label" or "space label" to a function from a step to (bytes, count).

    Each key gets a different site, so "label#2" is the same label at another site. `lines` follow the header.
    """

    def make_sample(trigger, step, amounts):
        return {
            "type": "sample",
            "at": trigger,
            "step": 0 if without_steps else step,
            "ms": STEP_MS * (step + 1),
            "resident_bytes": resident(min(step, steps - 1)),
            "live": [[id, *amount] for id, amount in enumerate(amounts)],
        }

    all_lines = [{"type": "stowage", "version": 1, "kind": "recording", "host": "node07", **header}, *lines]
    all_lines += [
        {
            "type": "series",
            "id": id,
            "space": name.rpartition(" ")[0] or "host",
            "label": name.split()[-1].split("#")[0],
            "site": f"a.c:{id}",
        }
        for id, name in enumerate(series)
    ]
    trigger = "time" if without_steps else "step"
    all_lines += [
        make_sample(trigger, step, [get_amount(step) for get_amount in series.values()]) for step in range(steps)
    ]
    if ended:
        all_lines += [
            make_sample("exit", steps, [(0, 0)] * len(series) if freed_at_exit else []),
            {"type": "end", "step": 0 if without_steps else steps, "ms": STEP_MS * (steps + 1)},
        ]
    write_lines(path, all_lines)


def make_stack_lines(id, *functions):
    """Returns the `frame` and `stack` lines for `functions`, which are inlined at one address, innermost first."""
    return [
        {
            "type": "frame",
            "id": id,
            "address": f"solver+0x{id}",
            "executable": True,
            "places": [{"function": name, "site": f"{name}.c:7"} for name in functions],
        },
        {"type": "stack", "id": id, "frames": [id]},
    ]

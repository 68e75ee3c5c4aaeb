"""Tests growth patterns that the seeded families in tests/recorder do not cover."""

import json
import random
from pathlib import Path

from harness import CommandTestCase, select_fields, main


class Shapes(CommandTestCase):
    def detect_growth(self, series):
        """`series` maps each (label, site) to a list with its size in each step."""
        lines = [{"type": "stowage", "version": 1}]
        lines += [
            {"type": "series", "id": id, "space": "host", "label": label, "site": site}
            for id, (label, site) in enumerate(series)
        ]
        rows = list(series.values())
        lines += [
            {
                "type": "sample",
                "at": "step",
                "step": step,
                "ms": step,
                "live": [
                    [id, row[step], 1] for id, row in enumerate(rows) if row[step] != (row[step - 1] if step else 0)
                ],
            }
            for step in range(len(rows[0]))
        ]
        Path("run.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return select_fields(self.load_report()["growing"], "label", "since_step", "bytes_per_step")

    def test_unique_labels_leak_is_detected_beside_noise_at_same_site(self):
        noise = random.Random(1)
        background = {
            ("temporary", "a.c:1"): [noise.randrange(1, 1 << 22) for _ in range(300)],
            ("buffer", "a.c:1"): [(step % 50 + 1) * 10000 for step in range(300)],
        }
        for lifetime, expected in (300, [(None, 100, 48)]), (60, []):
            messages = {
                (f"message {start}", "a.c:1"): [48 * (start <= step < start + lifetime) for step in range(300)]
                for start in range(100, 300)
            }
            self.assertEqual(self.detect_growth({**background, **messages}), expected)

    def test_buffer_shifted_or_scaled_by_refinement_is_not_growing(self):
        for steps in 100, 1000:
            series = {}
            for period in range(steps // 20, steps // 4, steps // 50):
                for change_step in range(3 * period, steps, steps // 7):
                    fill = [(step % period + 1) * 1024 for step in range(steps)]
                    for kind, base, factor in ("lifted", 1000000, 1), ("widened", 0, 8):
                        name = f"{kind} {period} {change_step}"
                        series[name, name] = fill[:change_step] + [base + factor * size for size in fill[change_step:]]
            self.assertEqual(self.detect_growth(series), [])

    def test_slowing_leak_is_growing(self):
        series = {
            (f"leak {change_step}", f"a.c:{change_step}"): [
                128 * max(step - 170, 0) - 64 * max(step - change_step, 0) for step in range(1000)
            ]
            for change_step in range(300, 800, 10)
        }
        self.assertEqual(len(self.detect_growth(series)), len(series))


main()

"""Tests the growth verdicts, the forecasts and the gates."""

import gzip
import json
import resource
import subprocess
from pathlib import Path

from harness import MIB, PROGRAM, STOWAGE, CommandTestCase, select_fields, main
from synthetic import STEP_MS, STEP_COUNT, make_constant, make_linear, write_recording


class Growth(CommandTestCase):
    def get_text_report(self, *options):
        return self.run_stowage("report", *options, "run.jsonl").stdout

    def test_doubling_container_is_growing_until_it_stops(self):
        for last, expected in (STEP_COUNT, [("vector",)]), (STEP_COUNT // 8, []):
            write_recording({"vector": lambda step: (4096 << min(step, last).bit_length(), 1)}, freed_at_exit=True)
            self.assertEqual(select_fields(self.load_report()["growing"], "label"), expected)

    def test_rise_freed_at_exit_is_reported_and_passes_gate(self):
        write_recording({"history": make_linear(MIB)}, without_steps=True, freed_at_exit=True)
        report = self.load_report()
        (rose,) = report["rose"]
        self.assertEqual((report["growing"], rose["label"]), ([], "history"))
        self.assertAlmostEqual(rose["gained_bytes"] / MIB, STEP_COUNT, delta=2)
        self.assertNotIn("No growth found", self.get_text_report("--fail-on-growth"))

    def test_rise_is_reported_when_killed_during_cleanup(self):
        write_recording({"history": lambda step: (MIB * (step + 1) * (step < STEP_COUNT - 1), 1)}, ended=False)
        self.assertEqual(
            select_fields(self.load_report()["rose"], "label", "gained_bytes"), [("history", (STEP_COUNT - 1) * MIB)]
        )

    def test_rise_within_larger_oscillation_passes_gate(self):
        write_recording({"field": lambda step: (MIB + step * 34620 % 100003, 1)}, steps=100)
        self.assertEqual(select_fields(self.load_report()["rising"], "label"), [("field",)])
        self.get_text_report("--fail-on-growth")

    def test_zero_size_blocks_grow_by_count(self):
        write_recording({"empty": lambda step: (0, 2000 * (step + 1))})
        self.assertEqual(
            select_fields(self.load_report()["growing"], "blocks_per_step", "gained_bytes", "gained_count"),
            [(2000, 0, 2000 * STEP_COUNT)],
        )
        self.run_stowage("report", "--fail-on-growth", "--min-growth", "1MiB", "run.jsonl", status=1)

    def test_gradually_touched_array_is_resident_growth(self):
        write_recording({"history": make_constant(4000 * MIB)}, resident=lambda step: 2 * MIB * (step + 1), ended=False)
        resident = self.load_report()["resident"]
        self.assertEqual(
            (resident["peak_bytes"], resident["growing"]["bytes_per_step"]), (2 * MIB * STEP_COUNT, 2 * MIB)
        )
        self.assertEqual((resident["growing"]["share"], resident["blocks_bytes"]), (1, None))
        self.assertIn("2.0 MiB per step since step 0: resident memory", self.get_text_report("--fail-on-growth"))

    def test_late_resident_rise_is_reported_for_any_shape(self):
        for get_mib, rise_mib in (
            (lambda step: 50 * (1 + step // 70), 50),
            (lambda step: min(step, 160), 61),
            (lambda step: min(step, 104), 0),
            (lambda step: 50 + step % 60 * 2, 0),
        ):
            for without_steps in False, True:
                write_recording({}, resident=lambda step: get_mib(step) * MIB, without_steps=without_steps, ended=False)
                self.assertAlmostEqual(
                    self.load_report()["resident"]["late_rise_bytes"] / MIB, rise_mib, delta=2 * without_steps
                )
                self.assertIn(
                    "but resident memory rose by" if rise_mib else "No growth found",
                    self.get_text_report("--fail-on-growth"),
                )
                self.assertIn("No growth found of", self.get_text_report("--min-growth", "70MiB"))

    def test_zero_size_orphans_are_counted_without_held_by(self):
        write_recording({"empty": lambda step: (0, 2000 * (step + 1))})
        with open("run.jsonl", "a") as file:
            for line in (
                {"type": "search", "step": STEP_COUNT},
                {"type": "orphans", "id": 0, "bytes": 0, "count": 399999},
                {"type": "held", "id": 0, "bytes": 0, "root": "last", "through": []},
            ):
                print(json.dumps(line), file=file)
        self.assertIn("of the process; 399999 blocks orphaned\n", self.get_text_report())

    def test_decaying_rise_is_rising_without_forecast(self):
        write_recording(
            {"cache": lambda step: (int(MIB * (1 - 0.99**step)), 1)}, lines=[{"type": "node", "limit": 200 * MIB}]
        )
        report = self.load_report()
        self.assertEqual(
            (report["growing"], select_fields(report["rising"], "label"), report["forecast"]), ([], [("cache",)], [])
        )
        self.assertIn("Still rising", self.get_text_report("--fail-on-growth"))

    def test_growth_is_sorted_by_gain_and_small_gains_are_summarized(self):
        write_recording(
            {
                "tiny": make_linear(10),
                "late": lambda step: (max(step - 179, 0) * MIB, 1),
                "long": make_linear(MIB // 4),
                "small": make_linear(20),
            }
        )
        self.assertEqual(
            select_fields(self.load_report()["growing"], "label", "gained_bytes"),
            [("long", 50 * MIB), ("late", 20 * MIB), ("small", 4000), ("tiny", 2000)],
        )
        self.assertRegex(
            self.get_text_report(),
            "(?s)gained 50.0 MiB in 200 blocks, 50% of the process.*and 2 more, which gained 5.9 KiB together",
        )

    def test_min_growth_omits_smaller_gain_and_passes_gate(self):
        write_recording({"steps": make_linear(1400)})
        for min_growth, status in ("280000", 1), ("280001", 0), (" 1 mib", 0):
            result = self.run_stowage(
                "report", "--json", "--fail-on-growth", "--min-growth", min_growth, "run.jsonl", status=status
            )
            self.assertEqual(len(json.loads(result.stdout)["growing"]), status)
        self.assertIn("No growth found of 1.0 MiB or more", self.get_text_report("--min-growth", "1MiB"))

    def test_churn_is_also_ranked_by_bytes(self):
        write_recording({f"l{id}": make_constant(8) for id in range(30)})
        with open("run.jsonl", "a") as file:
            print(
                json.dumps(
                    {"type": "churn", "allocated": [[0, 900 * MIB, 3]] + [[id, 8000, 1000] for id in range(1, 30)]}
                ),
                file=file,
            )
        self.assertEqual(self.load_report()["churn_by_bytes"][0]["label"], "l0")
        self.assertRegex(self.get_text_report(), 'largest by bytes:\n +900.0 MiB in 3 blocks +"l0"')


class Job(CommandTestCase):
    def write_ranks(self, ranks, size, **options):
        for rank in ranks:
            write_recording(
                {"halo": make_linear(MIB // 4)},
                f"{rank}.jsonl",
                rank=rank,
                pid=rank,
                ranks=size,
                host=f"node{rank // 3}",
                resident=lambda step: 50 * MIB + (step + 1) * MIB // 4,
                **options,
            )

    def test_node_forecast_sums_ranks_on_host(self):
        self.write_ranks(range(4), 4, lines=[{"type": "node", "limit": 600 * MIB}], freed_at_exit=True)
        report = self.load_report(*self.list_files())
        self.assertEqual(
            select_fields(report["nodes"], "host", "ranks", "resident_bytes"),
            [("node0", 3, 300 * MIB), ("node1", 1, 100 * MIB)],
        )
        self.assertEqual(
            select_fields(report["forecast"], "what", "host", "limit", "step", "seconds"),
            [("node", "node0", 600 * MIB, STEP_COUNT + 400, 400 * STEP_MS / 1000)],
        )
        text = self.run_stowage("report", *self.list_files()).stdout
        self.assertIn("at this rate node node0 is full at step 600, in about 20 s", text)
        self.assertIn("300.0 MiB in the peaks of the 3 ranks on node0, the fullest of 2 nodes", text)

    def test_device_forecast_sums_child_spaces(self):
        write_recording(
            {
                "cuda:0 a": make_linear(MIB),
                "cuda:0/part b": make_linear(3 * MIB),
                "cuda:0 mesh": make_constant(200 * MIB),
                "c": make_linear(MIB),
            },
            lines=[{"type": "space", "space": "cuda:0", "peak_bytes": 0, "capacity_bytes": 2000 * MIB}],
        )
        self.assertEqual(
            select_fields(self.load_report()["forecast"], "what", "kind", "step"),
            [("cuda:0", "device", STEP_COUNT + 250)],
        )

    def test_missing_ranks_are_listed_and_fail_require_complete(self):
        self.write_ranks([0, 1, 3], 4)
        self.assertEqual(select_fields([self.load_report(*self.list_files())], "job_size", "missing_ranks"), [(4, [2])])
        self.assertIn("3 of the job's 4 ranks; missing: rank 2.", self.run_stowage("report", *self.list_files()).stdout)
        self.assertIn("rank 2", self.run_stowage("report", "--require-complete", *self.list_files(), status=2).stderr)
        self.write_ranks([2], 4, ended=False)
        self.assertIn("rank 2", self.run_stowage("report", "--require-complete", *self.list_files(), status=2).stderr)
        self.run_stowage("report", "--fail-on-growth", *self.list_files(), status=1)
        self.write_ranks([2], 4)
        self.run_stowage("report", "--require-complete", *self.list_files())


class Gates(CommandTestCase):
    def test_fail_on_peak_fails_only_above_limit(self):
        write_recording({"mesh": make_constant(10 * MIB), "cuda:1 field": make_constant(30 * MIB)})
        for limits, status in [
            ("100MiB", 0),
            (str(100 * MIB - 1), 1),
            ("host=10MiB", 0),
            ("HOST = 9MiB", 1),
            ("cuda=29MiB", 1),
            ("1GiB,cuda:1=30MiB", 0),
            ("1GiB,host=1", 1),
            ("hsot=1GiB", 2),
            ("", 2),
            ("host=", 2),
            ("-1", 2),
            ("lots", 2),
        ]:
            result = self.run_stowage("report", "--fail-on-peak", limits, "run.jsonl", status=status)
            self.assertEqual(result.stderr == "", status == 0)

    def test_truncated_dump_exits_2_under_gate(self):
        self.run_process(PROGRAM, "dump", "complete")
        text = Path("complete").read_text()
        for length in text.index("\n") + 1, text.index("\n") + 20, text.rindex("{"):
            Path("truncated").write_text(text[:length])
            result = self.run_stowage("report", "--fail-on-leak", "truncated", status=2)
            self.assertIn("cut short", result.stderr)
            self.assertNotIn("Nothing live\n", result.stdout)

    def test_compressed_file_error_names_format(self):
        write_recording({"mesh": make_constant(1)})
        Path("run.gz").write_bytes(gzip.compress(Path("run.jsonl").read_bytes()))
        self.assertIn("compressed with gzip", self.run_stowage("report", "run.gz", status=2).stderr)

    def test_line_with_too_many_values_is_rejected_in_bounded_memory(self):
        Path("run.jsonl").write_text(
            '{"type":"stowage","version":1}\n{"type":"new","list":[' + "{}," * 2600000 + "{}]}\n"
        )
        result = subprocess.run(
            [STOWAGE, "report", "run.jsonl"],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (64 * MIB, 64 * MIB)),
        )
        self.assertRegex(result.stderr, "run.jsonl:2: the line has too many values")


main()

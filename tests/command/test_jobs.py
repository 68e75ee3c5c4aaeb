"""Tests reports over the files of a job: restarts, directories, and allocation failures."""

import gzip
import json
import signal
from pathlib import Path

from harness import PROGRAM, RANK, CommandTestCase, select_fields, main


class Restarts(CommandTestCase):
    def edit_header(self, path, **changes):
        header, rest = Path(path).read_text().split("\n", 1)
        Path(path).write_text(json.dumps({**json.loads(header), **changes}) + "\n" + rest)

    def test_set_step_jump_does_not_count_as_elapsed_steps(self):
        for first in 40_000, 5_000_000_001:
            self.record_scenario("resume", first, 600, 200)
            report = self.load_report()
            self.assertEqual(report["steps"], first + 600)
            (growing,) = report["growing"]
            self.assertEqual((growing["label"], growing["bytes_per_step"]), ("halo", 32))
            self.assertAlmostEqual(growing["since_step"], first + 200, delta=5)
            self.assertEqual(report["peak"][0]["step"], first + 300)
            self.assertEqual(sum(line["at"] == "step" for line in self.read_lines("run.jsonl", "sample")), 600)

    def test_segments_merge_into_one_rank_in_any_order(self):
        self.record_scenario("solve", 500, 100, path="a.jsonl")
        self.record_scenario("resume", 500, 500, 0, path="b.jsonl")
        self.record_scenario("resume", 1000, 400, 0, path="c.jsonl")
        for paths in ["a.jsonl", "b.jsonl", "c.jsonl"], ["b.jsonl", "c.jsonl", "a.jsonl"], ["."]:
            result = self.run_stowage("report", "--json", "--require-complete", *paths)
            report = json.loads(result.stdout)
            self.assertEqual((result.stderr, report["ranks"], report["steps"]), ("", 1, 1400))
            self.assertEqual(select_fields(report["growing"], "label", "bytes_per_step"), [("halo", 32)])
            self.assertAlmostEqual(report["growing"][0]["since_step"], 100, delta=5)
            self.assertEqual(select_fields(report["live"], "label", "count"), [("halo", 400)])
            self.assertEqual(select_fields(report["churn"], "label", "count")[0], ("scratch", 1400))
            self.assertEqual([node["ranks"] for node in report["nodes"]], [1])
        self.assertIn("rank 0, 2 restarts, 1400 steps", self.run_stowage("report", ".").stdout)

    def test_short_last_segment_keeps_earlier_findings(self):
        self.record_scenario("solve", 500, 0, path="a.jsonl")
        self.record_scenario("resume", 500, 2, 9, path="b.jsonl")
        self.run_stowage("report", "--fail-on-growth", ".", status=1)
        self.assertEqual(select_fields(self.load_report(".")["live"], "label", "count"), [("halo", 500)])

    def test_killed_segment_contributes_allocation_failure_but_no_leak(self):
        self.record_scenario("over-limit", path="a.jsonl", status=-signal.SIGKILL)
        self.record_scenario("resume", 500, 20, 99, path="b.jsonl")
        report = self.load_report(".")
        self.assertEqual((report["complete"], report["live"]), (True, []))
        self.assertEqual(select_fields(report["refused"], "label"), [("fine",)])

    def test_duplicate_rank_is_summed_with_warning(self):
        self.record_scenario("solve", 500, 0, path="a.jsonl")
        self.record_scenario("solve", 500, 0, path="b.jsonl")
        self.record_scenario("resume", 500, 500, 0, path="c.jsonl")
        self.edit_header("c.jsonl", **{key: self.read_lines("a.jsonl")[0][key] for key in ("time", "time_ms")})
        for pair, cause in (["a.jsonl", "b.jsonl"], "stow_set_step"), (["c.jsonl", "a.jsonl"], "overlap"):
            result = self.run_stowage("report", "--json", *pair)
            self.assertIn(cause, result.stderr)
            self.assertEqual(json.loads(result.stdout)["ranks"], 2)

    def test_different_ranks_and_programs_are_not_merged(self):
        self.record_scenario("solve", 50, 0, path="a.jsonl")
        self.record_scenario("resume", 50, 50, 0, path="b.jsonl", **{RANK: "1"})
        self.record_scenario("resume", 50, 50, 0, path="c.jsonl")
        self.edit_header("c.jsonl", command="/bin/other resume")
        self.assertEqual(self.load_report(".")["ranks"], 3)


class Directories(CommandTestCase):
    def test_directory_expands_to_recordings(self):
        for rank in "012":
            self.record_scenario("solve", 20, 0, path="job%j/%h.%r/run.jsonl", **{RANK: rank})
        self.run_process(PROGRAM, "dump", "job0/d.jsonl")
        Path("job0/slurm.out").write_text("step 1\n")
        Path("job0/.half-written.jsonl").write_text("")
        Path("job0/run.3.jsonl").write_text("")
        result = self.run_stowage("report", "--json", "job0")
        self.assertEqual(select_fields(json.loads(result.stdout)["files"], "rank"), [(0,), (1,), (2,)])
        self.assertRegex(result.stderr, r"^stowage: skipping job0/run.3.jsonl: .*empty\n.*skipping 1 dump.*\n$")

    def test_directory_without_recordings_expands_to_latest_dumps(self):
        self.run_process(PROGRAM, "dump", "d.1.jsonl")
        header, end = self.read_lines("d.1.jsonl")[0], {"type": "end", "step": 9}
        Path("d.2.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(end)}\n")
        self.assertEqual(select_fields(self.load_report(".")["files"], "steps", "live_bytes"), [(9, 0)])

    def test_unreadable_recording_in_directory_exits_2(self):
        self.record_scenario("solve", 20, 99)
        Path("run.1.jsonl.gz").write_bytes(gzip.compress(Path("run.jsonl").read_bytes()))
        self.assertIn("run.1.jsonl.gz: it is compressed", self.run_stowage("report", ".", status=2).stderr)

    def test_empty_directory_exits_2(self):
        self.assertIn("contains no", self.run_stowage("report", "--fail-on-leak", ".", status=2).stderr)


class AllocationFailures(CommandTestCase):
    def test_report_lists_every_rank_with_allocation_failure(self):
        ranks = [*range(30), 32, 33, 40]
        for rank in ranks:
            self.record_scenario("over-limit", path="%r.jsonl", status=-signal.SIGKILL, **{RANK: str(rank)})
        self.assertEqual([entry["rank"] for entry in self.load_report(".")["refused"]], ranks)
        self.assertIn("over a limit, ranks 0-29, 32, 33, 40\n", self.run_stowage("report", ".").stdout)


if __name__ == "__main__":
    main()

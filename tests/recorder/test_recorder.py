import os
import signal
import time
from pathlib import Path

from harness import MIB, PROGRAM, RANK, CommandTestCase, select_fields, main


class Recordings(CommandTestCase):
    def test_recording_contains_leaks_growth_peak_and_churn(self):
        self.assertEqual(self.record_scenario("solve", 1000, 212).stderr, "")
        report = self.load_report()
        self.assertEqual(select_fields([report], "complete", "ranks", "steps"), [(True, 1, 1000)])
        self.assertEqual(select_fields(report["live"], "label", "space", "site", "count", "bytes", "origin"),
                         [("halo", "host", "solver.c:41", 788, 788 * 32, "program")])
        self.assertEqual(select_fields(report["kept"], "label", "bytes"), [("table", 512)])
        self.assertEqual(select_fields(report["growing"], "label", "site", "since_step", "bytes_per_step"),
                         [("halo", "solver.c:41", 212, 32)])
        self.assertEqual(select_fields(report["churn"][:1], "label", "count"), [("scratch", 1000)])
        self.assertIsNone(report["untracked"])

    def test_recording_captures_holders_of_peak_within_step(self):
        self.record_scenario("solve", 1000, 1000)
        peak, = self.load_report()["peak"]
        self.assertEqual(select_fields([peak], "bytes", "step"), [(20 * MIB + 512, 500)])
        self.assertEqual(select_fields(peak["holders"], "label", "bytes"),
                         [("scratch", 16 * MIB), ("mesh", 4 * MIB), ("table", 512)])

    def test_peak_bytes_never_exceed_sum_of_holders(self):
        self.record_scenario("ramp")
        for peak in self.read_lines("run.jsonl", "peak"):
            self.assertLessEqual(peak["bytes"], sum(holder[1] for holder in peak["holders"]))
        self.assertEqual(select_fields(self.load_report()["peak"][0]["holders"], "bytes"), [(8000000,)])

    def test_killed_recording_has_usage_from_last_second(self):
        process = self.start_scenario("hang", STOWAGE_RECORD="run.jsonl")
        time.sleep(1)
        process.kill()
        process.wait()
        report = self.load_report()
        self.assertFalse(report["complete"])
        self.assertEqual(select_fields(report["live"], "label", "bytes"), [("late", 64 * MIB), ("early", 100)])
        self.assertEqual(report["peak"][0]["holders"][0]["label"], "late")

    def test_recorder_flushes_early_steps_immediately_and_later_steps_on_tick(self):
        for steps, delay_ms in (1, 0), (50, 0), (2048, 0), (3000, 1000):
            self.record_scenario("die", steps, delay_ms, status=-signal.SIGKILL)
            report = self.load_report()
            self.assertEqual(report["steps"], steps)
            self.assertEqual(select_fields(report["live"], "label", "count", "bytes"),
                             [("history", steps, 1000 * steps)])
            self.assertAlmostEqual(report["peak"][0]["bytes"], 1000 * steps, delta=5 * steps)

    def test_recording_has_peak_holders_for_each_of_many_spaces(self):
        self.record_scenario("many-spaces", 8000)
        peaks = {peak["space"]: select_fields(peak["holders"], "label", "bytes") for peak in self.load_report()["peak"]}
        self.assertEqual(len(peaks), 8001)
        self.assertEqual(peaks["host/patch 4000"], [("cells", 4000)])
        self.assertEqual(peaks["host/patch 8000"], [("spike", 50 * MIB), ("cells", 8000)])

    def test_recorder_flushes_allocation_failure_before_returning(self):
        self.record_scenario("over-limit", status=-signal.SIGKILL)
        report = self.load_report()
        self.assertEqual(select_fields(report["refused"], "label", "bytes", "site", "over_limit"),
                         [("fine", 32 * MIB, "solver.c:6", True)])
        self.assertEqual(select_fields(report["live"], "label"), [("coarse",)])

    def test_report_shows_last_allocation_failure(self):
        self.record_scenario("many-failures")
        self.assertEqual(select_fields(self.load_report()["refused"], "label"), [("try 99",)])

    def test_recorder_samples_by_time_without_steps(self):
        self.record_scenario("no-steps", 2200)
        growing, = self.load_report()["growing"]
        self.assertEqual(select_fields([growing], "label", "bytes_per_step"), [("log", None)])
        self.assertTrue(0 < growing["bytes_per_second"] < 300000)

    def test_untracked_growth_is_reported_but_passes_gate(self):
        self.record_scenario("untracked")
        self.assertAlmostEqual(self.load_report()["untracked"]["bytes_per_step"] / MIB, 0.25, delta=0.05)
        self.run_stowage("report", "--fail-on-growth", "run.jsonl")

    def test_unique_labels_have_exact_totals_in_bounded_series(self):
        self.record_scenario("new-labels", 30000, STOWAGE_SUPPRESS="cache *")
        self.assertLess(len(self.read_lines("run.jsonl", "series")), 7000)
        report = self.load_report()
        self.assertEqual(sum(row["count"] for row in report["live"]), 15000)
        self.assertEqual(select_fields(report["growing"], "label", "site", "bytes_per_step"),
                         [(None, "solver.c:2", 400)])
        churn = {id: count for line in self.read_lines("run.jsonl", "churn")
                 for id, _, count in line["allocated"]}
        self.assertEqual(sum(churn.values()), 60000)

    def test_recorder_promotes_large_and_reused_labels_beyond_site_limit(self):
        self.record_scenario("crowded-site")
        report = self.load_report()
        growing, = report["growing"]
        self.assertEqual(select_fields([growing], "label", "bytes_per_step"), [("halo", 48)])
        self.assertAlmostEqual(growing["since_step"], 600, delta=5)
        self.assertEqual(select_fields(report["live"], "label", "count", "bytes"), [("halo", 400, 400 * 48)])
        self.assertEqual(report["peak"][0]["holders"][0]["label"], "spike")

    def test_report_finds_leak_when_steps_are_skipped(self):
        self.record_scenario("many-live-labels")
        growing, = self.load_report()["growing"]
        self.assertEqual(growing["label"], "halo")
        self.assertAlmostEqual(growing["since_step"], 600, delta=10)
        self.assertAlmostEqual(growing["bytes_per_step"], 48, delta=1)

    def test_long_holder_lists_do_not_displace_samples(self):
        self.record_scenario("crowded-peak")
        # All 16 nested spaces list the same 60,000 holders, so keep only the peak lines of the host space.
        lines = Path("run.jsonl").read_text().splitlines(keepends=True)
        Path("run.jsonl").write_text("".join(line for line in lines
                                             if not line.startswith('{"type":"peak","space":"host/')))
        report = self.load_report()
        self.assertEqual(select_fields(report["growing"], "label"), [("lost",)])
        self.assertEqual(len(report["peak"][0]["holders"]), 60001)

    def test_downsampling_bounds_file_and_preserves_peak_onset_and_totals(self):
        self.record_scenario("many-labels", 9000, 400, 399, 0)
        count_samples = self.read_lines("run.jsonl", "sample")
        self.assertLess(os.path.getsize("run.jsonl"), 25 * MIB)
        self.assertLess(sum(sample["step"] < 1000 and sample["at"] == "step" for sample in count_samples), 500)
        self.assertEqual(max(max(entry[1:]) for sample in count_samples for entry in sample["live"]), 50 * MIB)
        report = self.load_report()
        growing, = report["growing"]
        self.assertAlmostEqual(growing["since_step"], 3000, delta=90)
        self.assertAlmostEqual(growing["bytes_per_step"], 1, delta=0.02)
        self.assertEqual(report["peak"][0]["holders"][0]["label"], "spike")
        self.assertEqual(report["churn"][0]["count"], 9000)
        self.assertEqual(sum(row["bytes"] for row in report["live"]),
                         self.read_lines("run.jsonl", "space")[-1]["bytes"])
        self.assertEqual(self.list_files(), ["run.jsonl"])

    def test_recording_to_invalid_path_warns_once(self):
        os.mkfifo("unread")
        for path in "no/such.jsonl", ".", "unread":
            self.assertRegex(self.record_scenario("solve", 100, 0, path=path).stderr,
                             r"\Astowage: not recording to [^\n]*\n\Z")

    def test_recording_to_stalled_pipe_times_out(self):
        os.mkfifo("pipe")
        self.addCleanup(os.close, os.open("pipe", os.O_RDONLY | os.O_NONBLOCK))
        self.assertRegex(self.record_scenario("solve", 20000, 0, path="pipe").stderr,
                         r"\Astowage: stopped recording to [^\n]*stopped reading\n\Z")

    def test_recording_follows_dangling_symlink(self):
        os.mkdir("scratch")
        os.symlink("scratch/link.jsonl", "run.jsonl")
        os.symlink("real.jsonl", "scratch/link.jsonl")
        self.record_scenario("solve", 20, 0)
        self.assertTrue(self.load_report("scratch/real.jsonl")["complete"])
        os.symlink("loop", "loop")
        self.assertIn("symbolic links", self.record_scenario("solve", 20, 0, path="loop").stderr)

    def test_escaped_percent_sign_is_not_rank_field(self):
        for rank in "0", "1":
            self.record_scenario("solve", 20, 0, path="%%r.jsonl", **{RANK: rank})
        self.assertEqual(self.list_files(), ["%r.jsonl", "%r.rank1.jsonl"])

    def test_recording_to_full_disk_warns_once_and_stays_readable(self):
        self.assertRegex(self.record_scenario("small-disk", 20000, "d.jsonl").stderr,
                         r"\Astowage: stopped recording to [^\n]*too large\n\Z")
        self.assertEqual(select_fields(self.load_report()["growing"], "label"), [("halo",)])

    def test_truncated_recording_fails_gate_at_any_offset(self):
        for size in range(5000, 5200, 13):
            self.record_scenario("small-disk", size, "d.jsonl")
            result = self.run_stowage("report", "--fail-on-growth", "run.jsonl", status=2)
            self.assertIn("stops early: File too large", result.stderr)

    def test_ranks_with_shared_path_reuse_their_files_across_runs(self):
        for rank in "0", "1", "2", "2", "0", "1":
            self.record_scenario("solve", 20, 0, **{RANK: rank})
        self.assertEqual(self.list_files(), ["run.jsonl", "run.rank1.jsonl", "run.rank2.jsonl"])
        self.assertEqual(select_fields(self.load_report(*self.list_files())["files"], "rank"), [(0,), (1,), (2,)])

    def test_child_processes_do_not_modify_parent_recording(self):
        self.record_scenario("children", PROGRAM)
        parent_file, spawned = self.list_files()
        self.assertEqual(select_fields(self.load_report(parent_file)["live"], "label"), [("parent",)])
        self.assertEqual(len(self.read_lines(parent_file, "end")), 1)
        self.assertEqual(select_fields(self.load_report(spawned)["live"], "label"), [("halo",)])

    def test_recording_survives_closed_descriptors_and_chdir(self):
        self.record_scenario("daemonise", "own.txt")
        self.assertEqual(Path("own.txt").read_text(), "")
        self.assertEqual(select_fields(self.load_report()["live"], "label"), [("late",), ("early",)])

    def test_recorder_does_not_use_lowest_descriptors(self):
        self.record_scenario("reopen")
        self.assertTrue(self.load_report()["complete"])

    def test_recorder_thread_exits_after_last_program_thread(self):
        self.record_scenario("pthread-exit")
        self.assertTrue(self.load_report()["complete"])

    def test_command_does_not_overwrite_stowage_record_path(self):
        self.record_scenario("solve", 20, 0)
        before = Path("run.jsonl").read_bytes()
        for command in ["report", "run.jsonl"], ["spaces"], ["settings"]:
            self.run_stowage(*command, STOWAGE_RECORD="run.jsonl")
        self.assertEqual((self.list_files(), Path("run.jsonl").read_bytes()), (["run.jsonl"], before))


main()

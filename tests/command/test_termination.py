import json
import os
import signal
import subprocess
import time
from pathlib import Path

from harness import MIB, PROGRAM, STOWAGE, CommandTestCase, build_environment, main, select_fields
from synthetic import make_linear, write_recording


class SyntheticTermination(CommandTestCase):
    def test_killed_job_has_cause_and_time_but_no_forecast(self):
        node = {"type": "node", "limit": 1024 * MIB}
        write_recording({"halo": make_linear(MIB)}, ended=False, lines=[node], time=86400)
        self.assertIn("at this rate node node07 is full", self.run_stowage("report", "run.jsonl").stdout)
        killed = {"type": "termination", "signal": 9}
        write_recording({"halo": make_linear(MIB)}, ended=False, lines=[node, killed], time=86400)
        text = self.run_stowage("report", "run.jsonl", TZ="UTC").stdout
        self.assertRegex(text, r"rank 0 was terminated by signal 9 .*\nThe last sample is from 1970-01-02 00:00:10 UTC")
        self.assertNotRegex(text, "still going|is full")
        report = self.load_report()
        self.assertEqual((report["termination"], report["forecast"]), ({"rank": 0, "signal": 9, "time": 86410}, []))
        self.assertEqual(self.run_stowage("top", "--count", 3, "run.jsonl").stdout.count("signal 9"), 1)

    def test_exit_without_end_line_is_not_reported_as_unfinished(self):
        exited, stop = {"type": "termination", "exit_status": 0}, {"type": "stop", "cause": "untracked"}
        for lines, expected in (
            ([exited], "rank 0 exited with status 0"),
            ([exited, stop], "s\nThe recording stops early"),
        ):
            write_recording({}, ended=False, lines=lines, time=1000)
            text = self.run_stowage("report", "run.jsonl").stdout
            self.assertIn(expected, text)
            self.assertNotRegex(text, "did not finish|last sample is")

    def test_report_names_rank_that_was_killed_first(self):
        for rank, number, steps in (0, 15, 30), (1, 9, 20), (2, 15, 30):
            lines = [{"type": "termination", "signal": number}]
            write_recording({}, f"{rank}.jsonl", ended=False, lines=lines, steps=steps, rank=rank, time=1000)
        self.assertEqual(select_fields([self.load_report(".")["termination"]], "rank", "signal"), [(1, 9)])
        self.assertIn("2 more of the ranks terminated early", self.run_stowage("report", ".").stdout)

    def test_allocation_failures_are_ordered_by_time(self):
        for rank, ms in enumerate([30, 20, 10]):
            refusal = {"type": "refusal", "space": "host", "label": "mesh", "size": ms, "step": 1, "ms": ms}
            write_recording({}, f"{rank}.jsonl", lines=[refusal], rank=rank, time=1000)
        self.assertEqual([failure["rank"] for failure in self.load_report(".")["refused"]], [2, 1, 0])
        self.assertRegex(self.run_stowage("report", ".").stdout, "10 B refused.*ranks 0-2, first on rank 2")

    def test_orphans_of_one_rank_name_that_rank(self):
        for rank in range(3):
            write_recording({"halo": make_linear(8)}, f"{rank}.jsonl", rank=rank)
            with open(f"{rank}.jsonl", "a") as recording:
                recording.write('{"type":"search","step":200}\n')
                recording.write('{"type":"orphans","id":0,"bytes":8,"count":1}\n' * (rank == 1))
        self.assertIn("; all on rank 1\n", self.run_stowage("report", ".").stdout)


class RecordedTermination(CommandTestCase):
    def setUp(self):
        super().setUp()
        if "  run " not in self.run_stowage("--help").stdout:
            self.skipTest("needs the run command")

    def run_and_kill(self, *launcher, before_kill=lambda: None):
        command = [STOWAGE, "run", "--quiet", "--record", "run.jsonl", "--", *launcher, PROGRAM, "hang"]
        environment = build_environment(STOWAGE_SYSTEM_ROOT=str(Path("root").absolute()))
        Path("run.jsonl").unlink(missing_ok=True)
        options = dict(stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        with subprocess.Popen(command, env=environment, **options) as process:
            try:
                process.stdout.readline()
                self.wait_until(lambda: Path("run.jsonl").exists() and '"late"' in Path("run.jsonl").read_text())
                before_kill()
                os.kill(json.loads(Path("run.jsonl").read_text().splitlines()[0])["pid"], signal.SIGKILL)
                process.wait(timeout=60)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return self.load_report()["termination"]

    def test_exit_status_precedes_end_line(self):
        self.run_stowage("run", "--quiet", "--record", "run.jsonl", "--", PROGRAM, "solve", 1, 1)
        self.assertEqual([line["type"] for line in self.read_lines("run.jsonl")[-2:]], ["termination", "end"])
        self.assertEqual(self.load_report()["termination"]["exit_status"], 0)

    def test_oom_kill_requires_increase_of_simulated_cgroup_counter(self):
        Path("root/proc/self").mkdir(parents=True)
        for membership, path in (
            ("0::/job/task", "job/memory.events"),
            ("4:memory:/job", "memory/job/memory.oom_control"),
        ):
            counter = Path("root/sys/fs/cgroup", path)
            counter.parent.mkdir(parents=True)
            counter.write_text("oom_kill_disable 0\noom_kill 3\n")
            Path("root/proc/self/cgroup").write_text(membership + "\n")
            termination = self.run_and_kill()
            self.assertEqual((termination["signal"], "oom_kill" in termination), (9, False))
            self.assertAlmostEqual(termination["time"], time.time(), delta=60)
            self.assertTrue(self.run_and_kill(before_kill=lambda: counter.write_text("oom_kill 4\n"))["oom_kill"])
            self.assertIn("counted an out-of-memory kill", self.run_stowage("report", "run.jsonl").stdout)

    def test_child_of_launcher_is_terminated_with_unknown_cause(self):
        self.assertEqual(set(self.run_and_kill("sh", "-c", '"$@"; true', "sh")), {"rank", "time"})
        self.assertIn("rank 0 was terminated.", self.run_stowage("report", "run.jsonl").stdout)

    def test_child_that_launcher_kills_without_waiting_is_terminated(self):
        script = '"$0" hang >ready & until test -s ready; do sleep 0.05; done; (sleep 0.2; kill -9 $!) & exit 1'
        self.run_stowage("run", "--quiet", "--record", "run.jsonl", "--", "sh", "-c", script, PROGRAM, status=1)
        self.assertIn("rank 0 was terminated.", self.run_stowage("report", "run.jsonl").stdout)


main()

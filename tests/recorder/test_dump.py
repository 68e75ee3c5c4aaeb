import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from harness import SPECIAL_LABELS, PROGRAM, RANK, STOWAGE, CommandTestCase, build_environment, select_fields, main


class Dumps(CommandTestCase):
    def test_dump_lists_blocks_between_header_and_end_lines(self):
        self.run_process(PROGRAM, "dump", "d.jsonl")
        lines = self.read_lines("d.jsonl")
        self.assertEqual(select_fields(lines[:1], "type", "version", "kind", "rank", "command"),
                         [("stowage", 1, "dump", 0, f"{PROGRAM} dump d.jsonl")])
        self.assertEqual(lines[-1], {"type": "end", "step": 1})
        blocks = self.read_lines("d.jsonl", "allocation")
        self.assertCountEqual(select_fields(blocks, "label", "space", "size", "refs", "site", "step", "region"),
                              [("halo", "host", 96, 2, "solver.c:41", 1, "solve/exchange"),
                               ("table", "host", 512, 1, "solver.c:11", 1, ""),
                               ("cells", "host/mesh", 4096, 1, "mesh.c:7", 1, "")])
        self.assertEqual([block["label"] for block in blocks if block.get("kept")], ["table"])
        self.assertTrue(all(int(block["address"], 16) % 64 == 0 for block in blocks))

    def test_special_labels_round_trip_as_valid_utf8(self):
        self.record_scenario("labels", "d.jsonl", *SPECIAL_LABELS)
        expected = {label.decode(errors="backslashreplace") for label in SPECIAL_LABELS}
        for path, kind in ("d.jsonl", "allocation"), ("run.jsonl", "series"):
            self.assertEqual({line["label"] for line in self.read_lines(path, kind)}, expected)

    def test_dump_to_invalid_path_returns_error_with_cause(self):
        os.mkdir("directory")
        for path, cause in [("no/such.jsonl", "No such file"), ("directory", "Is a directory"),
                            ("x" * 5000, "too long")]:
            self.assertRegex(self.run_process(PROGRAM, "dump", path).stdout, f"STOW_ERR_IO .*{cause}")
        self.assertIn("STOW_ERR_INVALID", self.run_process(PROGRAM, "dump", "").stdout)
        self.assertEqual(self.list_files(), ["directory"])

    def test_dump_to_full_disk_preserves_previous_file(self):
        Path("d.jsonl").write_text("earlier")
        self.assertIn("STOW_ERR_IO", self.run_process(PROGRAM, "small-disk", 10000, "d.jsonl").stdout)
        self.assertEqual((self.list_files(), Path("d.jsonl").read_text()), (["d.jsonl"], "earlier"))

    def test_dump_follows_symlink_and_writes_to_stream(self):
        Path("target").touch()
        os.symlink("target", "link")
        self.run_process(PROGRAM, "dump", "link")
        self.assertTrue(os.path.islink("link") and self.read_lines("target", "end"))
        self.assertIn('{"type":"end"', self.run_process(PROGRAM, "dump", "/dev/stdout").stdout)

    def test_dump_to_descriptor_symlink_appends_to_log(self):
        os.symlink("/proc/self/fd/7", "link")
        self.run_process("sh", "-c", '{ echo before >&7; "$0" dump link; echo after >&7; } 7>log', PROGRAM)
        self.assertRegex(Path("log").read_text(), r'(?s)\Abefore\n{"type":"stowage".*"end"[^\n]*\nafter\n\Z')

    def test_dump_does_not_replace_file_of_other_rank(self):
        for rank in "0", "1", "1", "0":
            self.run_process(PROGRAM, "dump", "d.jsonl", **{RANK: rank})
        self.run_process(PROGRAM, "dump", "%r%%.jsonl", **{RANK: "7"})
        self.assertEqual(self.list_files(), ["7%.jsonl", "d.jsonl", "d.rank1.jsonl"])

    def test_dump_does_not_replace_active_recording(self):
        process = self.start_scenario("hang", STOWAGE_RECORD="run.jsonl")
        self.run_process(PROGRAM, "dump", "run.jsonl")
        recording, dump = self.list_files()
        self.assertRegex(dump, r"\Arun\.pid\d+\.jsonl\Z")
        process.kill()
        process.wait()
        self.assertIn('"kind":"recording"', Path(recording).read_text())
        self.run_process(PROGRAM, "dump", "run.jsonl")
        self.assertEqual(self.read_lines("run.jsonl")[0]["kind"], "dump")

    def test_each_signal_writes_dump_without_stopping_program(self):
        process = self.start_scenario("hang", STOWAGE_DUMP_SIGNAL="usr1")
        for number in 1, 2:
            path = Path(f"stowage-dump.{process.pid}.{number}.jsonl")
            process.send_signal(signal.SIGUSR1)
            self.wait_until(path.exists)
            self.assertEqual(select_fields(self.load_report(str(path))["live"], "label"), [("late",), ("early",)])
        self.assertIsNone(process.poll())

    def test_signal_dump_does_not_replace_existing_file(self):
        Path("d.1.jsonl").write_text("from a node where the pid was the same")
        for name, rank in ("d.2.jsonl", {}), ("d.3.jsonl", {}), ("d.rank5.1.jsonl", {RANK: "5"}):
            process = self.start_scenario("hang", STOWAGE_DUMP_SIGNAL="usr1", STOWAGE_DUMP_PATH="d.jsonl", **rank)
            process.send_signal(signal.SIGUSR1)
            self.wait_until(Path(name).exists)
            self.assertEqual(self.read_lines(name)[0]["pid"], process.pid)
        self.assertIn("from a node", Path("d.1.jsonl").read_text())

    def test_path_expands_job_and_host_and_creates_directories(self):
        for job, setting in [("0", {}), ("17", {"SLURM_JOB_ID": "17", "PBS_JOBID": "other"}),
                             ("8.head", {"PBS_JOBID": "8.head"}), (".._9", {"LSB_JOBID": "../9"})]:
            self.run_process(PROGRAM, "dump", "job%j/%h/dumps/d.jsonl", STOWAGE_RECORD="%j.%h/%r.jsonl", **setting)
            self.assertTrue(self.read_lines(f"job{job}/{os.uname().nodename}/dumps/d.jsonl", "end"))
            self.assertTrue(self.read_lines(f"{job}.{os.uname().nodename}/0.jsonl", "end"))
        self.assertIn("No such file", self.run_process(PROGRAM, "dump", "missing/%j/d.jsonl").stdout)

    def test_exit_waits_for_pending_signal_dump(self):
        self.run_process(PROGRAM, "signal-at-the-end", STOWAGE_DUMP_SIGNAL="USR1")
        path, = self.list_files()
        self.assertEqual(select_fields(self.load_report(path)["live"], "count"), [(20000,)])


class DumpCommand(CommandTestCase):
    def start_process(self, *command):
        options = dict(stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        process = subprocess.Popen(command, env=build_environment(TMPDIR=os.getcwd()), **options)
        self.addCleanup(process.communicate)
        self.addCleanup(os.killpg, process.pid, signal.SIGKILL)
        return process

    def test_dump_of_deadlocked_process_lists_orphans_on_request(self):
        process = self.start_scenario("deadlock", STOWAGE_RECORD="run.jsonl")
        self.wait_until(lambda: "memfd" in self.run_process("ls", "-l", f"/proc/{process.pid}/fd/").stdout)
        os.mkdir("100%r")
        os.chdir("100%r")
        self.assertEqual(self.run_stowage("dump", process.pid, "-o", "d.%r").stdout, f"{os.getcwd()}/d.0\n")
        self.assertEqual(select_fields(self.load_report("d.0")["live"], "count", "orphaned_count"), [(100, 0)])
        self.run_stowage("dump", process.pid, "--orphans", "-o", "d.0")
        self.assertGreaterEqual(self.load_report("d.0")["live"][0]["orphaned_count"], 98)
        self.assertIsNone(process.poll())

    def test_concurrent_requests_each_get_their_dump(self):
        process = self.start_scenario("hang", STOWAGE_RECORD="run.jsonl")
        requests = [self.start_process(STOWAGE, "dump", str(process.pid), "-o", f"{i}.dump") for i in range(4)]
        for i, request in enumerate(requests):
            self.assertEqual(request.stdout.read().decode(), f"{os.getcwd()}/{i}.dump\n")
            self.assertTrue(self.read_lines(f"{i}.dump", "end"))

    def test_pid_of_run_command_selects_its_program(self):
        if "  run " not in self.run_stowage("--help").stdout:
            self.skipTest("needs the run command")
        process = self.start_process(STOWAGE, "run", "--", "sh", "-c", '"$0" hang; true', PROGRAM)
        process.stdout.readline()
        self.run_stowage("dump", process.pid, "-o", "d.jsonl")
        self.assertEqual(self.load_report("d.jsonl")["live"][0]["label"], "late")
        process = self.start_process(STOWAGE, "run", "--", "sh", "-c", '"$0" hang & "$0" hang; true', PROGRAM)
        self.assertEqual(process.stdout.read(12), b"ready\n" * 2)
        self.assertIn("runs 2 programs", self.run_stowage("dump", process.pid, "-o", "d.jsonl", status=2).stderr)

    def test_dump_of_process_whose_main_thread_has_exited(self):
        process = self.start_scenario("hang-in-thread", STOWAGE_RECORD="run.jsonl")
        self.wait_until(lambda: ") Z " in Path(f"/proc/{process.pid}/stat").read_text())
        self.run_stowage("dump", process.pid, "-o", "d.jsonl")
        self.assertEqual(self.load_report("d.jsonl")["live"][0]["label"], "late")

    def test_process_without_recording_is_refused_and_receives_no_signal(self):
        process = self.start_scenario("deadlock")
        self.assertIn("not recording", self.run_stowage("dump", process.pid, "-o", "d", status=2).stderr)
        self.assertRegex(Path(f"/proc/{process.pid}/status").read_text(), r"SigPnd:\t0+\nShdPnd:\t0+\n")
        process.kill()
        process.wait()
        self.assertIn("no running process", self.run_stowage("dump", process.pid, "-o", "d", status=2).stderr)

    def test_invalid_destination_is_reported(self):
        process = self.start_scenario("hang", STOWAGE_RECORD="run.jsonl")
        for path, cause in (
            ("no/d", "No such file"),
            ("-", "regular file"),
            (".", "regular file"),
            ("x" * 5000, "too long"),
        ):
            self.assertIn(cause, self.run_stowage("dump", process.pid, "-o", path, status=2).stderr)

    def test_request_to_stopped_process_is_cancelled(self):
        process = self.start_scenario("hang", STOWAGE_RECORD="run.jsonl")
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        self.assertIn("stopped", self.run_stowage("dump", process.pid, "-o", "first", status=2).stderr)
        process.send_signal(signal.SIGCONT)
        self.run_stowage("dump", process.pid, "-o", "second")
        self.assertEqual(self.list_files(), ["run.jsonl", "second"])

    def test_other_user_is_refused(self):
        if os.getuid() != 0 or not shutil.which("setpriv"):
            self.skipTest("needs root and setpriv")
        process = self.start_scenario("hang", STOWAGE_RECORD="run.jsonl")
        # The build directory may be unreadable for that user, so the command runs from a copy.
        os.chmod(".", 0o755)
        shutil.copy(STOWAGE, "stowage")
        shutil.copy(re.search(r"/\S*libstowage\.so\S*", self.run_process("ldd", STOWAGE).stdout)[0], ".")
        command = (
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "./stowage",
            "dump",
            process.pid,
            "-o",
            "d",
        )
        self.assertIn("only its owner", self.run_process(*command, status=2, LD_LIBRARY_PATH=".").stderr)
        self.assertNotIn("d", self.list_files())


main()

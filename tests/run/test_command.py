"""`stowage run` itself: streams, exit statuses, signals, recording files and rejected programs."""

import glob
import json
import os
import re
import shutil
import signal
import subprocess
import time

from harness import STOWAGE, RunTestCase, find_program, get_built_path, run_tests, summarize_leaks


class Command(RunTestCase):
    def write_script(self, source):
        (self.directory / "job").write_bytes(source.encode())
        (self.directory / "job").chmod(0o755)
        return "./job"

    def test_streams_and_exit_status_pass_through(self):
        result = self.run_command(
            STOWAGE, "run", "--quiet", "sh", "-c", "cat; echo $1 >&2; exit 3", "sh", "--help", stdin="in\n"
        )
        self.assertEqual((result.returncode, result.stdout, result.stderr), (3, "in\n", "--help\n"))
        self.assertEqual([path.name for path in self.directory.rglob("*")], ["tmp"])

    def test_fail_on_leak_fails_only_successful_leaking_run(self):
        for command, status in (("leak_block", 1), ("nothing", 0), ("leak_block; exit 5", 5)):
            result = self.run_with_stowage("--fail-on-leak", "sh", "-c", f"{get_built_path('scenarios')} {command}")
            self.assertEqual(result.returncode, status, result.stderr)
        self.assertEqual(self.run_with_stowage(get_built_path("scenarios"), "leak_block").returncode, 0)

    def test_fail_on_growth_fails_growing_program(self):
        result = self.run_with_stowage(
            "--fail-on-growth", "--step-on", "hypot", get_built_path("scenarios"), "grow_each_step"
        )
        self.assertEqual(result.returncode, 1, result.stderr)

    def test_script_run_reports_child_program(self):
        job = self.write_script(f"#!/bin/sh\nls job\nsleep 0.7\n{get_built_path('scenarios')} leak_block\nls job\n")
        self.run_and_compare(job)
        self.assertEqual([path.name for path in self.directory.glob("run*")], ["run.jsonl"])
        self.assertEqual(summarize_leaks(self.load_report()), [("leak_block", 1, 4321)])
        self.run_with_stowage("--all-processes", job)
        self.assertEqual(len(list(self.directory.glob("run*"))), 5)

    def get_reported_programs(self):
        headers = [json.loads(path.read_text().partition("\n")[0]) for path in self.directory.glob("run*")]
        return sorted(os.path.basename(header["command"].split()[0]) for header in headers)

    def get_system_python_command(self):
        if not os.path.exists("/usr/bin/python3"):
            self.skipTest("there is no /usr/bin/python3")
        return "/usr/bin/python3 -c 'import ctypes; ctypes.CDLL(None).malloc(7654321)'"

    def test_system_programs_are_reported_without_user_program(self):
        python = self.get_system_python_command()
        for line in (f"mkdir -p a; echo | sort; {python}; true", f"timeout 60 {python}; true"):
            result = self.run_with_stowage("--fail-on-leak", self.write_script(f"#!/bin/sh\n{line}\n"))
            self.assertEqual((result.returncode, self.get_reported_programs()), (1, ["python3"]))
            self.assertRegex(result.stderr, rf"report of python3\S* \(pid {self.load_report()['files'][0]['pid']}\)")
            self.assertIn(7654321, [row["bytes"] for row in self.load_report()["live"]])
        self.run_with_stowage("timeout", "60", "sort", "/dev/null")
        self.assertEqual(self.get_reported_programs(), ["sort"])

    def test_summary_identifies_child_programs_by_name_and_pid(self):
        result = self.run_with_stowage(
            "sh", "-c", f"{get_built_path('scenarios')} leak_block; {get_built_path('leaks')}; true"
        )
        report = self.load_report()
        pids = {os.path.basename(file["command"].split()[0]): file["pid"] for file in report["files"]}
        self.assertRegex(result.stderr, rf'"leak_block" .*; all in scenarios \(pid {pids["scenarios"]}\)')
        self.assertRegex(result.stderr, rf"(?m)^pid {pids['leaks']}: \S*leaks$")
        self.assertNotIn("rank", result.stderr)
        [row] = [row for row in report["live"] if row["bytes"] == 4321]
        self.assertEqual(row["most"]["pid"], pids["scenarios"])

    def test_partly_orphaned_row_keeps_program_name(self):
        (self.directory / "some.c").write_text(
            "#include <stdlib.h>\nvoid *last; int main() { for (int i = 0; i < 9; i++) last = malloc(7); }"
        )
        self.run_command(find_program("gcc"), "-g", "some.c", "-o", "some")
        result = self.run_with_stowage("sh", "-c", f"./some; {get_built_path('scenarios')} nothing; true")
        self.assertRegex(result.stderr, r'56 B in 8 blocks +"main" .*; all in some \(pid')

    def test_excluded_system_programs_are_listed(self):
        python, user_program = self.get_system_python_command(), f"{get_built_path('scenarios')} nothing"
        for line in (f"{python}; ls; {user_program}; true", f"{user_program}; ls; {python}; true"):
            result = self.run_with_stowage("--quiet", "--fail-on-leak", "sh", "-c", line)
            self.assertEqual((result.returncode, self.get_reported_programs()), (0, ["scenarios"]))
            self.assertRegex(result.stderr, r"left out, as the system's programs: python3[.\d]*, ls;")

    def test_recording_only_shell_gives_no_verdict(self):
        result = self.run_with_stowage(
            "--fail-on-growth", "sh", "-c", f"env -i {get_built_path('scenarios')} leak_block; true"
        )
        self.assertEqual(result.returncode, 2)
        self.assertIn("only sh itself was recorded", result.stderr)

    def test_step_on_counts_large_count_mpi_call_and_warns_without_steps(self):
        result = self.run_with_stowage("--step-on", "MPI_Allreduce", get_built_path("large-count"), "call")
        self.assertEqual(self.load_report()["steps"], 13)
        self.assertNotIn("no effect", result.stderr)
        for name in "MPI_Allreduce", "MPI_Barrier":
            result = self.run_with_stowage("--quiet", "--step-on", name, get_built_path("large-count"))
            self.assertIn("--step-on had no effect", result.stderr)

    def test_untracked_exec_is_reported_and_gives_no_verdict(self):
        for options, status in (((), 0), (("--fail-on-leak",), 2), (("--fail-on-growth",), 2)):
            result = self.run_with_stowage(*options, "env", "-i", get_built_path("scenarios"), "leak_block")
            self.assertEqual(result.returncode, status, result.stderr)
            self.assertIn("recording stops early", result.stderr)
        for ending in ("_exit", "quick_exit"):
            result = self.run_with_stowage(
                "--fail-on-leak", "env", get_built_path("scenarios"), "terminate_process", ending
            )
            self.assertEqual(result.returncode, 1, result.stderr)

    def test_child_exec_of_system_program_leaves_report_complete(self):
        shutil.copy(shutil.which("env"), self.directory / "wrapper")
        result = self.run_with_stowage(
            "--fail-on-leak", "sh", "-c", f"./wrapper true; {get_built_path('scenarios')} nothing; true"
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertTrue(self.load_report()["complete"])

    def test_all_processes_are_recorded_beyond_descriptor_limit(self):
        self.run_command(
            "sh",
            "-c",
            f"ulimit -n 64; {STOWAGE} run --quiet --record run.jsonl sh -c "
            f"'for i in $(seq 80); do {get_built_path('scenarios')} leak_block; done'",
        )
        self.assertEqual(summarize_leaks(self.load_report()), [("leak_block", 80, 80 * 4321)])

    def test_unrecorded_program_has_no_recorder_thread(self):
        self.run_and_compare("sh", "-c", "grep Threads /proc/self/status; true")

    def test_invalid_setting_warns_once_across_processes(self):
        leak_command = f"{get_built_path('scenarios')} leak_block"
        result = self.run_with_stowage(
            "sh", "-c", f"{leak_command}; STOWAGE_POOL=may {leak_command}", STOWAGE_POOL="maybe", STOWAGE_TYPO="1"
        )
        self.assertEqual(
            re.findall(r"ignoring (\S+):", result.stderr), ["STOWAGE_POOL=maybe", "STOWAGE_TYPO", "STOWAGE_POOL=may"]
        )

    def test_ranks_sharing_path_write_separate_files(self):
        for rank in "012":
            self.run_with_stowage(get_built_path("scenarios"), "leak_block", PMI_RANK=rank)
        self.assertEqual(
            sorted(path.name for path in self.directory.glob("run*")),
            ["run.jsonl", "run.rank1.jsonl", "run.rank2.jsonl"],
        )

    def test_record_path_creates_only_used_directories(self):
        self.run_command(
            STOWAGE,
            "run",
            "--record",
            "job%j/%h.%r/run.jsonl",
            get_built_path("scenarios"),
            "leak_block",
            PMI_RANK="3",
            SLURM_JOB_ID="17",
        )
        self.assertEqual(
            [str(path.relative_to(self.directory)) for path in self.directory.glob("job*/**/*")],
            [f"job17/{os.uname().nodename}.3" + name for name in ("", "/run.jsonl")],
        )

    def test_rank_preserves_file_of_other_rank_with_same_pid(self):
        other_header = '{"type":"stowage","kind":"recording","rank":3}'
        for rank, names in ("0", 2), ("5", 2), ("3", 1):
            result = self.run_command(
                STOWAGE,
                "run",
                "--record",
                f"{rank}.%p.jsonl",
                "sh",
                "-c",
                f"echo '{other_header}' > {rank}.$$.jsonl; echo $$; "
                f"exec {get_built_path('scenarios')} leak_block > /dev/null",
                PMI_RANK=rank,
            )
            plain = f"{rank}.{result.stdout.strip()}"
            self.assertEqual(len(list(self.directory.glob(f"{rank}.*"))), names, result.stderr)
            if names == 2:
                self.assertEqual((self.directory / f"{plain}.jsonl").read_text().strip(), other_header)
            report = self.load_report(f"{plain}.rank{rank}.jsonl" if names == 2 else f"{plain}.jsonl")
            self.assertIn("leak_block", [row["label"] for row in report["live"]])

    def test_unwritable_recording_still_prints_summary(self):
        (self.directory / "out").mkdir()
        result = self.run_command(
            STOWAGE,
            "run",
            "--record",
            "out/run.jsonl",
            "sh",
            "-c",
            f"mv out gone; exec {get_built_path('scenarios')} leak_block",
        )
        self.assertEqual(result.returncode, 2)
        self.assertIn("cannot write out/run.jsonl", result.stderr)
        self.assertIn('"leak_block"', result.stderr)

    def test_recording_through_symlink_to_log_preserves_log_lines(self):
        (self.directory / "link").symlink_to("/proc/self/fd/2")
        for redirection in ">", ">>":
            self.run_command(
                "sh",
                "-c",
                f"rm -f log; exec 2{redirection}log; echo earlier >&2; "
                f"{STOWAGE} run --record link {get_built_path('scenarios')} leak_block",
            )
            self.assertRegex(
                (self.directory / "log").read_text(), r'(?s)^earlier\n{"type":"stowage".*{"type":"end".*Leaked'
            )
            self.assertTrue((self.directory / "link").is_symlink())

    def test_recording_through_symlink_reaches_piped_stdout(self):
        (self.directory / "link").symlink_to("/proc/self/fd/1")
        result = self.run_command(STOWAGE, "run", "--record", "link", get_built_path("scenarios"), "leak_block")
        (self.directory / "run.jsonl").write_text(result.stdout)
        self.assertEqual(summarize_leaks(self.load_report()), [("leak_block", 1, 4321)])

    def test_recording_follows_dangling_symlink(self):
        (self.directory / "run.jsonl").symlink_to("scratch.jsonl")
        self.run_with_stowage(get_built_path("scenarios"), "leak_block")
        self.assertTrue((self.directory / "run.jsonl").is_symlink())
        self.assertEqual(summarize_leaks(self.load_report("scratch.jsonl")), [("leak_block", 1, 4321)])

    def test_truncated_recording_gives_no_verdict_in_run_and_report(self):
        for scenario in "grow_each_step", "grow_and_exit":
            result = self.run_with_stowage(
                "--fail-on-leak",
                "--step-on",
                "hypot",
                "sh",
                "-c",
                f"ulimit -f 4; {get_built_path('scenarios')} {scenario}; true",
            )
            self.assertEqual(result.returncode, 2, result.stderr)
            self.assertRegex(result.stderr, "(?s)stops early: File too large.*no verdict")
            later = self.run_command(STOWAGE, "report", "--fail-on-leak", "run.jsonl")
            self.assertEqual(later.returncode, 2)

    def test_missing_or_truncated_child_recording_gives_no_verdict(self):
        for child in (
            f"(ulimit -f 0; {get_built_path('scenarios')} leak_block)",
            f"{get_built_path('scenarios')} terminate_process kill",
        ):
            result = self.run_with_stowage("--fail-on-leak", "sh", "-c", f"{child}; true")
            self.assertEqual(result.returncode, 2, result.stderr)
            self.assertIn("no verdict", result.stderr)

    def start_run(self, *arguments):
        command = subprocess.Popen(
            [STOWAGE, "run", *arguments],
            cwd=self.directory,
            text=True,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.addCleanup(command.kill)
        return command

    def wait_until(self, command, condition):
        while not condition():
            self.assertIsNone(command.poll())
            time.sleep(0.05)

    def start_waiting_program(self):
        """Starts a program, and waits until the live recording shows its leak."""
        command = self.start_run("--record", "run.jsonl", get_built_path("scenarios"), "wait_for_signal")
        program = int(command.stdout.readline())
        self.wait_until(
            command, lambda: (self.directory / "run.jsonl").exists() and summarize_leaks(self.load_report())
        )
        return command, program

    def test_second_job_preserves_active_recording(self):
        command, program = self.start_waiting_program()
        result = self.run_with_stowage(get_built_path("scenarios"), "leak_block")
        self.assertRegex(result.stderr, r"another job is recording to run.jsonl.* run.pid\d+.jsonl")
        self.assertEqual([file["pid"] for file in self.load_report("run.jsonl")["files"]], [program])
        self.assertTrue(self.load_report("run.pid*.jsonl")["complete"])
        command.terminate()
        command.communicate()

    def test_recording_file_is_appended_until_exec_replaces_it(self):
        path = self.directory / "run.jsonl"
        command = self.start_run(
            "--record", path, "sh", "-c", f"read line; exec {get_built_path('scenarios')} leak_block"
        )
        self.wait_until(command, path.exists)
        with path.open() as first:
            size = len(first.read())
            self.wait_until(command, lambda: path.stat().st_size > size)
            self.assertNotEqual(first.read(), "")
        command.communicate("go\n")
        self.assertEqual(summarize_leaks(self.load_report()), [("leak_block", 1, 4321)])

    def test_recording_path_is_printed_before_summary(self):
        """The command blocks on its messages file, which the program has replaced with a named pipe."""
        command = self.start_run(
            "sh",
            "-c",
            "mkfifo $STOW_RUN_DIRECTORY/messages; echo $STOW_RUN_DIRECTORY; "
            f"exec {get_built_path('scenarios')} terminate_process raise",
        )
        with open(command.stdout.readline().strip() + "/messages", "w"):
            command.kill()
            output = command.communicate()[1]
        self.assertIn("signal 15", output)
        [path] = glob.glob(re.search("stowage report (.*)", output)[1])
        self.assertIn('"leak_block"', self.run_command(STOWAGE, "report", path).stdout)

    def test_signals_are_forwarded_to_program(self):
        for number, status in ((signal.SIGUSR1, signal.SIGUSR1), (signal.SIGTERM, -signal.SIGTERM)):
            command, _ = self.start_waiting_program()
            command.send_signal(number)
            self.assertIn('"leak_block"', command.communicate()[1])
            self.assertEqual(command.returncode, status)
            os.remove(self.directory / "run.jsonl")

    def test_killed_program_is_reported(self):
        command, program = self.start_waiting_program()
        os.kill(program, signal.SIGKILL)
        self.assertRegex(command.communicate()[1], r'(?s)signal 9.*"leak_block"')
        self.assertEqual(command.returncode, -signal.SIGKILL)

    def test_killing_command_kills_program_and_keeps_recording(self):
        command, _ = self.start_waiting_program()
        command.kill()
        command.communicate(timeout=10)
        self.assertEqual(summarize_leaks(self.load_report()), [("leak_block", 1, 4321)])

    def assert_rejected(self, cause, *arguments):
        result = self.run_command(STOWAGE, "run", *arguments)
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn(cause, result.stderr)

    def test_invalid_invocations_are_rejected_with_cause(self):
        self.assert_rejected("needs a program", "--")
        self.assert_rejected("no such program", "no-such-solver")
        self.assert_rejected("No such file", "./solver")
        self.assert_rejected("Is a directory", "./tmp")
        self.assert_rejected("write ./job", self.write_script("#!/bin/sh\n")[2:])
        self.assert_rejected("CRLF", self.write_script("#!/bin/sh\r\n"))
        self.assert_rejected("the interpreter of ./job", self.write_script("#!/no/shell\n"))
        self.assert_rejected("one function", "--wrapper", "a,b", "echo")
        self.assert_rejected("cannot record to", "--record", "no/directory/run.%r.jsonl", "echo")
        self.assert_rejected("Is a directory", "--record", "tmp", "echo")
        self.assert_rejected("cannot record to", "--record", "/proc/self/fd/99", "echo")

    def test_static_and_sanitized_programs_are_rejected(self):
        (self.directory / "empty.c").write_text("int main(void) { return 0; }\n")
        for flag, cause in (
            ("-static", "statically linked"),
            ("-static-pie", "statically linked"),
            ("-fsanitize=address", "sanitizer"),
        ):
            self.run_command(find_program("gcc"), flag, "empty.c", "-o", "empty")
            self.assert_rejected(cause, "./empty")


run_tests()

"""Dumps are complete under concurrent allocation, and neither a dump nor a slow pipe blocks other work."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from harness import MIB, PROGRAM, CommandTestCase, build_environment, main

ON_SIGNAL = {"STOWAGE_DUMP_SIGNAL": "USR1", "STOWAGE_DUMP_PATH": "dump.jsonl"}


def read_available(fd, size):
    with contextlib.suppress(BlockingIOError):
        return os.read(fd, size)
    return b""


def list_open_files(pid):
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(path)


class Busy(CommandTestCase):
    def open_pipe(self):
        os.mkfifo("pipe")
        fd = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        self.addCleanup(os.close, fd)
        return fd

    def test_dump_includes_concurrently_modified_blocks(self):
        for when in "exit", "dumps":
            process = self.start_scenario("remesh", "20000", STOWAGE_ORPHANS=when, **ON_SIGNAL)
            process.send_signal(signal.SIGUSR1)
            self.wait_until(Path("dump.1.jsonl").exists)
            process.kill()
            live = {row["label"]: row for row in self.load_report("dump.1.jsonl")["live"]}
            self.assertIn(live["history"]["bytes"], (64 * MIB, 64 * MIB + 4096))
            self.assertAlmostEqual(live["patch"]["count"], 100, delta=1)
            self.assertEqual(live["cell"]["count"], 20000)
            os.remove("dump.1.jsonl")

    def test_report_states_bytes_missing_from_dump(self):
        self.run_process(PROGRAM, "cancel", 10)
        lines = Path("dump.jsonl").read_text().splitlines(keepends=True)
        lines.remove(next(line for line in lines if '"allocation"' in line))
        Path("dump.jsonl").write_text("".join(lines))
        self.assertEqual(self.load_report("dump.jsonl")["unlisted_bytes"], 64)
        self.assertIn("64 B", self.run_stowage("report", "dump.jsonl").stdout.partition("Live")[0])

    def test_recording_continues_during_signal_dump(self):
        pipe = self.open_pipe()
        process = self.start_scenario("remesh", "100000", STOWAGE_RECORD="run.jsonl",
                             **{**ON_SIGNAL, "STOWAGE_DUMP_PATH": "pipe"})
        process.send_signal(signal.SIGUSR1)
        self.wait_until(lambda: read_available(pipe, 1))

        def count_samples():
            return Path("run.jsonl").read_text().count('"sample"')

        def has_new_samples():
            self.assertNotIn(b'"end"', read_available(pipe, 65536))
            return count_samples() >= before + 3

        before = count_samples()
        self.wait_until(has_new_samples)

    def test_kill_during_dump_leaves_no_temporary_file(self):
        try:
            os.close(os.open(".", os.O_TMPFILE | os.O_RDWR))
        except OSError:
            self.skipTest("this file system does not support O_TMPFILE")
        process = self.start_scenario("remesh", "1000000", **ON_SIGNAL)
        process.send_signal(signal.SIGUSR1)
        self.wait_until(lambda: self.list_files() or any(os.getcwd() in each for each in list_open_files(process.pid)))
        process.kill()
        process.wait()
        self.assertIn(self.list_files(), ([], ["dump.1.jsonl"]))

    def test_slow_pipe_reader_does_not_block_steps_or_dump(self):
        pipe = self.open_pipe()
        process = subprocess.Popen([PROGRAM, "step-and-dump"], env=build_environment(STOWAGE_RECORD="pipe"))
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)

        # At 128 bytes for each poll, reading every step's sample would take minutes.
        def is_dumped():
            read_available(pipe, 128)
            return Path("dump.jsonl").exists()

        self.wait_until(is_dumped)

    def test_dump_completes_in_cancelled_thread_without_leaking_descriptors(self):
        self.assertEqual(self.run_process(PROGRAM, "cancel", 1000).stdout, "cancelled 1, left open 0\n")
        self.assertEqual(self.list_files(), ["dump.jsonl"])
        self.assertEqual(len(self.read_lines("dump.jsonl", "allocation")), 1000)


main()

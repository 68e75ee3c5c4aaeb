"""Runs an installed program plain and under `stowage run`, and compares the results."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path

from harness import STOWAGE, RunTestCase, find_program

TIMEOUT_SECONDS = 60
# The distribution's programs take precedence over version managers' wrapper scripts.
os.environ["PATH"] = "/usr/bin:/usr/sbin:/bin:/sbin:" + os.environ["PATH"]


def kill_processes_with_variable(variable):
    """Kills each process whose environment has `variable` (NAME=value). A daemon leaves its process group."""
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if variable.encode() in path.read_bytes().split(b"\0"):
                os.kill(int(path.parent.name), signal.SIGKILL)


class ComparisonTestCase(RunTestCase):
    def run_in_new_directory(self, command, files, environment):
        """Runs `command` in a directory that has only `files`. Returns the exit status, stdout and stderr."""
        # Both runs use the same path, because programs print it.
        directory = self.directory / "work"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        for name, content in files.items():
            (directory / name).write_text(textwrap.dedent(content).lstrip("\n"))
        environment = {**self.environment, "LC_ALL": "C.UTF-8", "HOME": str(directory), **environment}
        environment["COMPATIBILITY_TEST"] = str(self.directory)
        # The output goes to files, because a daemon can keep a pipe open after `command` exits.
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            try:
                status = subprocess.run(
                    command,
                    cwd=directory,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    timeout=TIMEOUT_SECONDS,
                    start_new_session=True,
                ).returncode
            finally:
                kill_processes_with_variable(f"COMPATIBILITY_TEST={self.directory}")
            stdout.seek(0)
            stderr.seek(0)
            return status, stdout.read(), stderr.read()

    def assert_compatible(self, *command, expected, tracked=None, requires=(), status=0, files={}, environment={}):
        """Asserts that `stowage run` changes neither the exit status, stdout nor stderr of `command`.

        The plain run must exit with `status`, and its stdout must contain `expected`. Each program in `tracked`, by
        default `command[0]`, must have a recording that has allocations, and no recording may have stopped early.
        Skips the test if `command[0]` or a program in `requires` is not installed.
        """
        for name in (command[0], *requires):
            find_program(name)
        plain = self.run_in_new_directory(command, files, environment)
        self.assertEqual(plain[0], status, plain)
        self.assertIn(expected, plain[1], plain)

        launcher = (STOWAGE, "run", "--quiet", "--all-processes", "--record", self.directory / "run.%p.jsonl", "--")
        self.assertEqual(self.run_in_new_directory((*launcher, *command), files, environment), plain)

        recordings = self.load_report()["files"]
        self.assertEqual([recording for recording in recordings if recording["stopped"]], [])
        programs = {Path(recording["command"].split()[0]).name for recording in recordings if recording["peak_bytes"]}
        self.assertLessEqual(set(tracked or command[:1]), programs)

    def assert_script_compatible(self, script, **options):
        """As `assert_compatible`, for a shell script that stops at its first failed command."""
        self.assert_compatible("sh", "-ec", textwrap.dedent(script), **options)

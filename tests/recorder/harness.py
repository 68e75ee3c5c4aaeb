"""Helpers for the tests of the recorder and the command. CMake passes the program paths in the environment."""

import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

STOWAGE = os.environ["STOW_TEST_COMMAND"]
PROGRAM = os.environ["STOW_TEST_PROGRAM"]
RANK = "OMPI_COMM_WORLD_RANK"
SKIPPED = 77
MIB = 1 << 20

SPECIAL_LABELS = [b'q"uote\\', b"new\nline\r", b"\x1b[2Jescape", b"bad\xff\xfe", "température ☃".encode(),
              b"%s%n", b"semi;colon #hash", "turn\u202e\u0085\u2028".encode(),
              b"</script><img src=x onerror=document.title='markup'><!--<script>"]


def build_environment(**settings):
    inherited = {name: value for name, value in os.environ.items()
            if not name.startswith(("STOWAGE_", "OMPI_", "PMI", "SLURM_", "PBS_", "LSB_", "NO_COLOR"))}
    return {**inherited, "STOWAGE_LEAKS": "off", **settings}


def select_fields(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


class CommandTestCase(unittest.TestCase):
    """Runs each test in an empty temporary directory."""

    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.addCleanup(os.chdir, "/")
        os.chdir(directory.name)

    def run_process(self, *command, status=0, **settings):
        arguments = [str(argument) if isinstance(argument, int) else argument for argument in command]
        result = subprocess.run(arguments, env=build_environment(**settings), capture_output=True, timeout=100,
                              stdin=subprocess.DEVNULL, encoding="utf-8")
        self.assertEqual(result.returncode, status, result.stderr)
        return result

    def record_scenario(self, *scenario, path="run.jsonl", **settings):
        return self.run_process(PROGRAM, *scenario, STOWAGE_RECORD=path, **settings)

    def start_scenario(self, *scenario, **settings):
        process = subprocess.Popen([PROGRAM, *scenario], env=build_environment(**settings), text=True,
                                   stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        self.assertEqual(process.stdout.readline(), "ready\n")
        return process

    def wait_until(self, condition):
        deadline = time.monotonic() + 20
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)

    def run_stowage(self, *arguments, **options):
        return self.run_process(STOWAGE, *arguments, **options)

    def load_report(self, *paths):
        return json.loads(self.run_stowage("report", "--json", *(paths or ["run.jsonl"])).stdout)

    def read_lines(self, path, kind=None):
        lines = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
        return [line for line in lines if kind in (None, line["type"])]

    def list_files(self):
        return sorted(os.listdir())


def main():
    """Runs the tests. Exits with SKIPPED if none failed but any was skipped."""
    result = unittest.main(exit=False, verbosity=2).result
    sys.exit(1 if not result.wasSuccessful() else SKIPPED if result.skipped else 0)

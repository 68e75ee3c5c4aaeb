"""Helpers for the tests of `stowage run`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["STOW_TEST_BUILD"]).resolve()
STOWAGE = str(BUILD / "bin/stowage")
SOURCES = Path(__file__).resolve().parent / "programs"
# Matches an unresolved site placeholder, or the private prefix of a runtime's site or of an interceptor's space.
INTERNAL_NAME_PATTERN = r"\x1a|runtime:|observed "
LEAK_MARKER = re.compile(r"leak: ([\w:]+) (\d+) (\d+|\*)(?: ([a-z][\w:-]+))?")


def get_built_path(name, directory="tests/run"):
    path = BUILD / directory / name
    if not path.exists():
        raise unittest.SkipTest(f"{name} was not built")
    return str(path)


def find_program(name):
    if not shutil.which(name):
        raise unittest.SkipTest(f"{name} is not installed")
    return shutil.which(name)


def find_marked_site(source, name):
    lines = (SOURCES / source).read_text().splitlines()
    return next(f"{source}:{n}" for n, line in enumerate(lines, 1) if f"site: {name} " in line)


def get_program_rows(report, key="live"):
    return [row for row in report[key] if row["origin"] == "program"]


def summarize_leaks(report):
    return sorted((row["label"], row["count"], row["bytes"]) for row in get_program_rows(report))


class RunTestCase(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.directory = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.directory)
        (self.directory / "tmp").mkdir()
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("STOWAGE_")}
        self.environment["TMPDIR"] = str(self.directory / "tmp")

    def run_command(self, *command, stdin="", **settings):
        return subprocess.run(
            command,
            cwd=self.directory,
            env={**self.environment, **settings},
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )

    def run_with_stowage(self, *arguments, **kwargs):
        return self.run_command(STOWAGE, "run", "--record", "run.jsonl", *arguments, **kwargs)

    def load_report(self, pattern="run*.jsonl", options=()):
        result = self.run_command(STOWAGE, "report", "--json", "--all", *options, *self.directory.glob(pattern))
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout)

    def run_and_compare(self, *command, options=(), status=0, **kwargs):
        """Runs `command` with and without `stowage run`, compares status and stdout, and returns the tracked result."""
        plain = self.run_command(*command, **kwargs)
        result = self.run_with_stowage(*options, "--", *command, **kwargs)
        self.assertEqual(plain.returncode, status, plain.stderr)
        self.assertEqual((result.returncode, result.stdout), (status, plain.stdout), result.stderr)
        return result

    def assert_leaks_as_marked(self, source, report, host="host"):
        found = {os.path.basename(row["site"]): row for row in get_program_rows(report)}
        expected, actual = {}, {}
        for number, line in enumerate((SOURCES / source).read_text().splitlines(), 1):
            if mark := LEAK_MARKER.search(line):
                expected[f"{source}:{number}"] = (*mark.groups()[:3], mark[4] or host)
        for site, row in found.items():
            size = "*" if site in expected and expected[site][2] == "*" else str(row["bytes"])
            actual[site] = (row["label"], str(row["count"]), size, row["space"])
        self.assertEqual(actual, expected)
        self.assertEqual(len(get_program_rows(report)), len(expected))


def run_tests():
    result = unittest.main(exit=False).result
    sys.exit(1 if not result.wasSuccessful() else 77 if result.skipped else 0)

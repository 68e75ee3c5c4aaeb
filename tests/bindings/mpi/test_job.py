"""Tests the job summary on four MPI ranks.

Usage: test_job.py MPIEXEC PROGRAM LIB MODULE_SOURCE
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

MPIEXEC, PROGRAM, LIB, MODULE = sys.argv[1:5]
LOCAL_OPTIONS = ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1",
           "--mca", "oob_tcp_if_include", "lo", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
LOCAL_OPTIONS += ["--allow-run-as-root"] * (os.geteuid() == 0)


def run_four_ranks(*command):
    return subprocess.run([MPIEXEC, *LOCAL_OPTIONS, "-n", "4", *command], check=True, text=True, timeout=120,
                          stdout=subprocess.PIPE, env={**os.environ, "STOWAGE_LEAKS": "off"}).stdout


class JobSummaryTest(unittest.TestCase):
    def test_summary_merges_different_labels_and_spaces(self):
        lines = run_four_ranks(PROGRAM, "plain").splitlines()
        self.assertEqual(lines[0], "stowage: a job of 4 ranks")
        self.assertRegex(lines[1], r"^  resident: least .* on rank 2$")
        self.assertRegex(lines[2], rf"^  fullest node: {socket.gethostname()}, with .* in 4 ranks$")
        self.assertEqual(lines[3:], [
            "  host: least 1.1 KiB, mean 11.3 MiB, most 37.0 MiB on rank 2",
            "    at its peak: least 1.1 KiB, mean 27.3 MiB, most 64.0 MiB on rank 3",
            "  host/solver: least 0 B, mean 2.0 MiB, most 8.0 MiB on rank 1",
            "    at its peak: least 0 B, mean 2.0 MiB, most 8.0 MiB on rank 1",
            '  "ghost particles" (host): least 100 B, mean 9.3 MiB, most 37.0 MiB on rank 2',
            '  "only \\x1b[1mhere" (host): least 0 B, mean 2.0 MiB, most 8.0 MiB on rank 1',
            '  "field" (host): least 1000 B, mean 2.4 KiB, most 3.9 KiB on rank 3'])

    def test_summary_selects_node_by_usage_and_omits_small_labels(self):
        lines = run_four_ranks(PROGRAM, "nodes").splitlines()
        self.assertRegex(lines[2], r"fullest node: .* in 1 rank$")
        self.assertEqual([line.split('"')[1] for line in lines[7:-1]],
                         ["ghost particles"] + [f"level {n}" for n in range(29, 20, -1)])
        self.assertEqual(lines[-1], "  ... and smaller labels")

    def test_failed_reduction_returns_error_and_prints_nothing(self):
        self.assertEqual(run_four_ranks(PROGRAM, "failing"), "")

    @unittest.skipUnless(shutil.which("mpifort") and shutil.which("gfortran"), "needs mpifort")
    def test_fortran_binding_prints_summary(self):
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(["mpifort", "-std=f2018", "-Wall", "-Werror", MODULE,
                            Path(__file__).resolve().with_name("job.f90"), f"-L{LIB}",
                            f"-Wl,-rpath,{LIB}", "-lstowage"], cwd=directory, check=True)
            lines = run_four_ranks(f"{directory}/a.out").splitlines()
        self.assertEqual(lines[:2], ["before", "stowage: a job of 4 ranks"])
        self.assertEqual(lines[-1], '  "density" (host): least 100 B, mean 250 B, most 400 B on rank 3')


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])

"""Real programs give the same results under `stowage run`."""

import sys

from harness import SOURCES, STOWAGE, RunTestCase, find_program, get_built_path, get_program_rows, run_tests

PYTHON = """
import concurrent.futures, ctypes, hashlib, json, multiprocessing, subprocess, sys, zlib
def work(n):
    text = json.dumps([{"n": i, "text": "x" * (i * n % 2000)} for i in range(2000)])
    echoed = subprocess.run(["cat"], input=zlib.compress(text.encode()), capture_output=True)
    return hashlib.sha256(echoed.stdout).hexdigest()
with concurrent.futures.ThreadPoolExecutor(4) as threads:
    print(list(threads.map(work, range(8))))
with multiprocessing.get_context("fork").Pool(2) as processes:
    print(processes.map(work, range(4)))
print(subprocess.check_output([sys.executable, "-c", "print(6 * 7)"]), ctypes.CDLL(None).abs(-3))
"""


class Real(RunTestCase):
    def test_python_with_threads_and_subprocesses_is_unchanged(self):
        self.run_and_compare(sys.executable, "-c", PYTHON, options=["--all-processes"])
        self.assertGreater(len(list(self.directory.glob("run*.jsonl"))), 8)

    def test_gcc_output_is_unchanged(self):
        result = self.run_and_compare(
            find_program("gcc"),
            "-O2",
            "-D_GNU_SOURCE",
            "-S",
            "-o",
            "-",
            SOURCES / "scenarios.c",
            options=["--all-processes"],
        )
        self.assertIn("main:", result.stdout)
        self.assertIn("cc1", result.stderr)

    def test_cholmod_client_is_unchanged(self):
        result = self.run_and_compare(get_built_path("test-cholmod", "tests/bindings/clients"), CK_FORK="no")
        self.assertIn("100%", result.stdout)

    def test_open_mpi_job_is_unchanged_and_reports_leaks(self):
        if "Open MPI" not in self.run_command(find_program("mpirun"), "--version").stdout:
            self.skipTest("mpirun is not Open MPI's")
        mpirun = (
            "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo "
            "--mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 1 -n 4"
        ).split()
        stowage = [STOWAGE, "run", "--record", "run.%r.jsonl", "--step-on", "MPI_Allreduce", "--"]
        plain = self.run_command(*mpirun, get_built_path("mpi"))
        for command in (mpirun + stowage, stowage + mpirun):
            for old in self.directory.glob("run*"):
                old.unlink()
            result = self.run_command(*command, get_built_path("mpi"))
            self.assertEqual((result.returncode, result.stdout), (0, plain.stdout), result.stderr)
            report = self.load_report()
            self.assertEqual((report["ranks"], report["steps"], report["complete"]), (4, 100, True))
            self.assert_leaks_as_marked("mpi.c", report)
            self.assertEqual([round(row["bytes_per_step"]) for row in get_program_rows(report, "growing")], [64])
            self.assertLess(len(report["live"]), 10)
            self.assertGreater(sum(row["count"] for row in report["live"]), 1000)


run_tests()

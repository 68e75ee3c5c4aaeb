"""Anonymous mappings, and the attribution of memory to a runtime or to the program."""

import ctypes.util
import json
import os
import re
import shutil

from harness import (
    SOURCES,
    STOWAGE,
    RunTestCase,
    find_marked_site,
    find_program,
    get_built_path,
    get_program_rows,
    run_tests,
)

# With these settings, Open MPI starts no daemon and uses no network interface.
MPI_SINGLETON_SETTINGS = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self"}


def get_remaining_mappings(report):
    return {
        os.path.basename(row["site"]): (row["count"], row["bytes"]) for row in report["kept"] if row["space"] == "mmap"
    }


def get_growing_sites(report):
    return {(row["label"], os.path.basename(row["site"]), row["origin"]) for row in report["growing"]}


def make_growing_site(source, function):
    return function, find_marked_site(source, function), "program"


class Mappings(RunTestCase):
    def test_remaining_mapping_parts_are_counted_but_not_leaks(self):
        lines = enumerate((SOURCES / "mappings.c").read_text().splitlines(), 1)
        expected = {
            f"mappings.c:{number}": (int(mark[1]), int(mark[2]))
            for number, line in lines
            if (mark := re.search(r"remains: (\d+) (\d+)", line))
        }
        result = self.run_and_compare(get_built_path("mappings"), options=["--fail-on-leak"])
        self.assertRegex(result.stderr, r"(?s)No leaks.*Still mapped")
        report = self.load_report()
        self.assertEqual(get_remaining_mappings(report), expected)
        self.assertLess(next(row["bytes"] for row in report["peak"] if row["space"] == "mmap"), 1 << 20)

    def test_mapping_growth_fails_gate(self):
        result = self.run_with_stowage("--fail-on-growth", "--step-on", "usleep", get_built_path("mappings"), "grow")
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertEqual(
            [(row["label"], row["space"], os.path.basename(row["site"])) for row in self.load_report()["growing"]],
            [("map_each_step", "mmap", find_marked_site("mappings.c", "grow"))],
        )

    def test_pool_chunks_are_not_counted_as_mappings(self):
        self.run_and_compare(get_built_path("converted"))
        self.assertNotIn("mmap", [row["space"] for row in self.load_report()["peak"]])

    def test_adopted_mapping_counts_once_and_dump_lists_remainder(self):
        self.run_and_compare(get_built_path("converted"), MAP="1", DUMP="dump.jsonl")
        for report in self.load_report(), self.load_report("dump.jsonl"):
            self.assertEqual([(row["label"], row["bytes"]) for row in report["kept"]], [("adopt_mapping", 8192)])
            self.assertIn(("mapped", 8192), [(row["label"], row["bytes"]) for row in report["live"]])


class Runtimes(RunTestCase):
    def test_support_library_blocks_belong_to_caller(self):
        self.run_and_compare(get_built_path("supported"))
        self.assert_leaks_as_marked("support_library.c", self.load_report())

    def test_kokkos_keeps_initialization_blocks_and_labels_later_views(self):
        self.run_and_compare(get_built_path("kokkos4"))
        self.assert_leaks_as_marked("kokkos4.cpp", self.load_report())
        result = self.run_command(get_built_path("kokkos4-all"))
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(result.stderr, r"(?s)orphaned 7.8 KiB = 8000 bytes in 1 block.*reachable: 300 bytes in 1 block")

    def test_gpu_library_constructors_report_no_leak(self):
        result = self.run_with_stowage("--fail-on-leak", get_built_path("gpu-libraries"))
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("Held by runtimes", result.stderr)

    def test_hip_runtime_constructors_report_no_leak(self):
        library = ctypes.util.find_library("amdhip64") or self.skipTest("HIP is not installed")
        result = self.run_with_stowage("--fail-on-leak", get_built_path("tool-variable"), LD_PRELOAD=library)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(result.stderr, "(?s)Held by runtimes.*libamdhip64")

    def test_system_mpi_program_reports_no_leak(self):
        result = self.run_with_stowage("--fail-on-leak", find_program("ompi_info"))
        self.assertEqual((result.returncode, get_program_rows(self.load_report())), (0, []), result.stderr)


class RuntimeGrowth(RunTestCase):
    def run_growth_check(self, step, *arguments, status=1, **settings):
        self.result = self.run_with_stowage(
            "--fail-on-growth", "--step-on", step, *arguments, **MPI_SINGLETON_SETTINGS, **settings
        )
        self.assertEqual(self.result.returncode, status, self.result.stderr)
        return self.load_report()

    def test_runtime_growth_is_attributed_to_call_but_bounded_pool_is_not(self):
        for stacks in "auto", "none":
            report = self.run_growth_check("runtime_step", "--stacks", stacks, get_built_path("pools"))
            self.assertEqual(get_growing_sites(report), {make_growing_site("pools.c", "create_handle")})
            [row] = report["growing"]
            self.assertEqual((round(row["bytes_per_step"]), row["runtime"]), (256, "libmca_pools.so"))
            self.assertIn("held by libmca_pools.so", self.result.stderr)
            self.assertEqual(get_program_rows(report), [])

    def test_runtime_growth_is_found_by_time_despite_final_cleanup(self):
        result = self.run_with_stowage("--fail-on-growth", get_built_path("pools"), "steps")
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertEqual(get_growing_sites(self.load_report()), {make_growing_site("pools.c", "create_handle")})

    def test_slow_runtime_startup_is_not_growth(self):
        result = self.run_with_stowage("--fail-on-growth", get_built_path("pools"), "start")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertTrue(self.load_report()["growth_judged"])

    def test_runtime_growth_can_be_suppressed_by_call(self):
        for pattern in "create_handle", "*" + find_marked_site("pools.c", "create_handle"):
            report = self.run_growth_check("runtime_step", get_built_path("pools"), status=0, STOWAGE_SUPPRESS=pattern)
            self.assertEqual(get_program_rows(report, "growing"), [])

    def test_wrapper_option_moves_growth_site_in_run_and_report(self):
        expected = {make_growing_site("pools.c", "main")}
        report = self.run_growth_check("runtime_step", "--wrapper", "create_handle", get_built_path("pools"))
        self.assertEqual(get_growing_sites(report), expected)
        self.assertNotIn("no effect", self.result.stderr)
        self.run_growth_check("runtime_step", get_built_path("pools"))
        result = self.run_command(STOWAGE, "report", "--json", "--wrapper", "create_handle", "run.jsonl")
        self.assertEqual((get_growing_sites(json.loads(result.stdout)), result.stderr), (expected, ""))

    def test_unfreed_mpi_objects_are_growth(self):
        found = get_growing_sites(self.run_growth_check("MPI_Barrier", get_built_path("handles")))
        for function in "make_type", "make_communicator", "send_halo", "allocate_buffer":
            self.assertIn(make_growing_site("handles.c", function), found)
        self.assertEqual(
            self.run_growth_check("MPI_Barrier", get_built_path("handles"), "free", status=0)["growing"], []
        )

    def test_runtime_callers_are_ranked_against_runtime_total(self):
        self.run_growth_check("runtime_step", get_built_path("pools"), "both")
        self.assertRegex(
            self.result.stderr,
            r"libmca_pools.so \(host\), the runtime's own\n +2.9 MiB in 30 blocks +from "
            r"runtime_use_pool[^\n]*\n(?![^\n]*create_handle)",
        )

    def test_unclosed_fortran_units_are_growth(self):
        self.run_command(find_program("gfortran"), "-g", "-O1", SOURCES / "units.f90", "-o", "solver")
        [row] = self.run_growth_check("usleep", "./solver")["growing"]
        self.assertEqual(
            (os.path.basename(row["site"]), row["origin"]), (find_marked_site("units.f90", "open"), "program")
        )


class Libraries(RunTestCase):
    def test_petsc_leak_reports_program_line_from_any_install_path(self):
        program = get_built_path("vectors")
        library = re.search(r"(libpetsc\S*) => (\S+)", self.run_command("ldd", program).stdout)
        shutil.copy(library[2], self.directory / library[1])
        linked = self.run_command("ldd", program, LD_LIBRARY_PATH=str(self.directory)).stdout
        self.assertIn(str(self.directory / library[1]), linked, "LD_LIBRARY_PATH does not select the copy of PETSc")
        leaks = []
        for settings in {}, {"LD_LIBRARY_PATH": str(self.directory)}:
            result = self.run_with_stowage("--step-on", "MPI_Barrier", program, **MPI_SINGLETON_SETTINGS, **settings)
            site = find_marked_site("vectors.c", "gather")
            self.assertIn(site, result.stderr.partition("Leaked")[0])
            report = self.load_report()
            callers = [
                caller
                for row in get_program_rows(report)
                for caller in row["callers"]
                if any(link["site"].endswith(site) for link in caller["stack"])
            ]
            leaks.append([sum(caller[key] for caller in callers) for key in ("bytes", "count")])
            # With either attribution, the report also shows the library's frames below the program's call.
            self.assertIn("VecCreate_Seq", result.stderr.partition("Leaked")[0])
        self.assertEqual(get_program_rows(report)[0]["label"], "PetscMallocAlign")
        self.assertEqual(leaks[0], leaks[1])
        self.assertGreater(leaks[0][0], 200 * 8000)
        self.assertEqual(leaks[0][1] % 200, 0)


run_tests()

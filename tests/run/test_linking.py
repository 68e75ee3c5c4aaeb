"""Programs that link stowage::all and run without `stowage run`."""

import re

from harness import (
    BUILD,
    INTERNAL_NAME_PATTERN,
    SOURCES,
    STOWAGE,
    RunTestCase,
    find_marked_site,
    find_program,
    get_built_path,
    get_program_rows,
    run_tests,
    summarize_leaks,
)

RECORD = {"STOWAGE_RECORD": "run.jsonl"}
WRAPPER = ("--wrapper", "make_array")


class Reports(RunTestCase):
    def test_exit_report_is_symbolized_and_omits_runtime_blocks(self):
        result = self.run_command(get_built_path("leaks++-all"), "no failures", **RECORD)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(
            result.stderr,
            r'8000 bytes in 1 block: "mesh::Grid::refine" \(host\), '
            r"allocated at \S*leaks.cpp:\d+, step 0\n +called from main at",
        )
        self.assertNotRegex(result.stderr, INTERNAL_NAME_PATTERN + "|libstdc|libc.so")
        report = self.load_report(options=WRAPPER)
        self.assert_leaks_as_marked("leaks.cpp", report)
        self.assertIn("runtime", {row["origin"] for row in report["live"]})

    def test_exit_report_is_not_written_to_data_file_that_reuses_closed_stderr(self):
        for command in ('"$0" open 2>&-', '"$0" fclose'):
            result = self.run_command("sh", "-c", command, get_built_path("closed_stderr"), STOWAGE_LEAK_EXIT_CODE="9")
            self.assertEqual((result.returncode, (self.directory / "data.txt").read_text()), (9, "descriptor 2\n"))

    def test_dump_is_symbolized(self):
        self.run_command(get_built_path("labels-all"), "grow")
        self.assertNotRegex((self.directory / "dump.jsonl").read_text(), INTERNAL_NAME_PATTERN)
        report = self.load_report("dump.jsonl")
        self.assertEqual(summarize_leaks(report), [("history", 200, 200000), ("leak_halo", 200, 14400)])
        self.assertTrue(get_program_rows(report)[0]["site"].endswith(find_marked_site("labels.c", "history")))

    def test_exit_report_separates_orphans_from_reachable_blocks(self):
        result = self.run_command(get_built_path("labels-all"), "leaks", **RECORD)
        self.assertRegex(result.stderr, r'still reachable: 72 bytes.*\n.*"leak_halo".* held by held\n')
        report = self.load_report()
        self.assertTrue(report["orphans_judged"])
        self.assertEqual(
            {row["label"] for row in get_program_rows(report) if row["orphaned_count"]},
            {"copied", "interior", "aligned", "grown", "second", "leak_labelled_blocks"},
        )

    def test_leak_settings_apply_to_malloc_blocks(self):
        lost = "copied,interior,aligned,grown,second,leak_labelled_blocks"
        for status, settings in (
            (9, {}),
            (9, {"STOWAGE_SUPPRESS": lost}),
            (9, {"STOWAGE_LEAKS": "orphans"}),
            (0, {"STOWAGE_LEAKS": "orphans", "STOWAGE_SUPPRESS": lost}),
            (0, {"STOWAGE_SUPPRESS": lost + ",leak_h*"}),
            (0, {"STOWAGE_SUPPRESS": "*labels.c:*"}),
        ):
            result = self.run_command(get_built_path("labels-all"), "leaks", STOWAGE_LEAK_EXIT_CODE="9", **settings)
            self.assertEqual((result.returncode, bool(result.stderr)), (status, status != 0), settings)

    def test_malloc_failure_at_limit_reports_holders(self):
        result = self.run_command(get_built_path("labels-all"), "limit", STOWAGE_LIMIT="host=4MiB")
        self.assertEqual(result.stdout, "refused\n")
        self.assertRegex(result.stderr, rf"called at \S*{find_marked_site('labels.c', 'refused')}\n")
        self.assertIn('in 1 block: "basis"\n', result.stderr)
        self.assertRegex(
            self.run_command(get_built_path("leaks++-all")).stderr,
            r'8000 bytes in 1 block: "mesh::Grid::refine" at \S*leaks.cpp:\d+\n',
        )

    def test_limit_exceeded_in_library_constructor_is_reported(self):
        result = self.run_command(get_built_path("early-caller"), STOWAGE_LIMIT="host=4")
        self.assertRegex(
            result.stderr, r"^stowage: the limit of host rejected an allocation of 10 bytes during library"
        )

    def test_linked_program_under_run_reports_each_block_once(self):
        result = self.run_with_stowage("--fail-on-leak", *WRAPPER, get_built_path("leaks++-all"), "no failures")
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertEqual(len(re.findall("(?i)leaked", result.stderr)), 1)
        self.assert_leaks_as_marked("leaks.cpp", self.load_report())

    def test_each_mpi_rank_is_recorded(self):
        result = self.run_command(
            find_program("mpirun"),
            "--allow-run-as-root",
            "--oversubscribe",
            "-n",
            "4",
            get_built_path("mpi-all"),
            STOWAGE_RECORD="run.%r.jsonl",
        )
        self.assertIn("rank 2: orphaned 6.3 KiB = 6436 bytes in 100 blocks", result.stderr)
        self.assert_leaks_as_marked("mpi.c", self.load_report())

    def test_cuda_is_tracked_with_any_cmake_link_order_in_simulation(self):
        for program in "cuda-shared-all", "cuda-static-all":
            self.assertEqual(self.run_command(get_built_path(program), **RECORD).stdout, "0 2\n")
            self.assert_leaks_as_marked("cuda.c", self.load_report())


class LinkOrder(RunTestCase):
    def link_program(self, *flags, name="solver"):
        lib = BUILD / "lib"
        result = self.run_command(
            find_program("cc"),
            "-g",
            "-fno-builtin",
            "-pthread",
            "-o",
            name,
            f"-I{SOURCES.parents[2]}/include",
            SOURCES / "labels.c",
            f"-L{lib}",
            f"-Wl,-rpath,{lib}",
            *flags,
            "-lstowage",
        )
        self.assertEqual(result.returncode, 0, result.stderr)

    def assert_gap_reported(self, cause, *launcher):
        result = self.run_command(*launcher, "./solver", "usage", **RECORD)
        self.assertEqual((result.returncode, result.stdout[:7]), (0, "0 64 0 "), result.stderr)
        self.assertRegex(result.stderr, "^stowage: stowage::all tracks nothing, since " + cause)
        verdict = self.run_command(STOWAGE, "report", "--fail-on-leak", "run.jsonl")
        self.assertEqual(verdict.returncode, 2, verdict.stdout)
        self.assertIn("tracks nothing", verdict.stdout + verdict.stderr)
        self.assert_gate_fails(*launcher, "./solver", "usage")

    def assert_gate_fails(self, *command):
        result = self.run_command(*command, STOWAGE_LEAK_EXIT_CODE="9", STOWAGE_SUPPRESS="*")
        self.assertEqual(result.returncode, 9, result.stderr)
        self.assertRegex(result.stderr, "leaks cannot be ruled out: stowage::all tracks")

    def test_libc_before_shim_is_reported_as_gap(self):
        self.link_program("-Wl,--no-as-needed", "-lc", "-lstowage_all")
        self.assert_gap_reported("the malloc of libc.so.6 .* before the C library")
        self.run_with_stowage("./solver", "leaks")
        self.assert_leaks_as_marked("labels.c", self.load_report())

    def test_shim_linked_only_by_library_is_reported_as_gap(self):
        self.link_program("-shared", "-fPIC", "-lstowage_all", name="libsolver.so")
        self.run_command("cc", "-o", "solver", "./libsolver.so")
        self.assert_gap_reported("the malloc of libc.so.6 .* into the executable")

    def test_shim_loaded_by_dlopen_after_libstowage_is_reported_as_gap(self):
        self.link_program("-shared", "-fPIC", "-lstowage_all", name="libsolver.so")
        (self.directory / "loader.c").write_text(
            '#include <dlfcn.h>\nint main(void) { return !dlopen("./libsolver.so", RTLD_NOW); }\n'
        )
        self.run_command("cc", "-o", "loader", "loader.c", "-ldl")
        result = self.run_command("./loader", LD_PRELOAD=str(BUILD / "lib/libstowage.so"))
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("stowage::all tracks nothing, since the malloc of libc.so.6", result.stderr)

    def test_other_allocator_is_gap_before_shim_and_tracked_after(self):
        get_built_path("native-allocator")
        self.link_program("-Wl,--no-as-needed", "-lmimalloc", "-lstowage_all")
        self.assert_gap_reported("the malloc of libmimalloc.* before that library")
        self.link_program("-Wl,--no-as-needed", "-lstowage_all", "-lmimalloc")
        self.run_command("./solver", "leaks", **RECORD)
        self.assert_leaks_as_marked("labels.c", self.load_report())

    def test_sanitizer_is_reported_as_gap_and_program_runs(self):
        for sanitizer in "address", "thread":
            self.link_program(f"-fsanitize={sanitizer}", "-lstowage_all")
            self.assert_gap_reported("the malloc of .* without that allocator or sanitizer")

    def test_valgrind_is_reported_as_gap(self):
        self.link_program("-gdwarf-4", "-lstowage_all")
        self.assert_gap_reported("Valgrind", find_program("valgrind"), "-q")

    def test_driver_before_shim_is_reported_as_gap_in_simulation(self):
        result = self.run_command(get_built_path("cuda-late-all"))
        self.assertEqual((result.returncode, result.stdout), (0, "0 2\n"), result.stderr)
        self.assertIn("only part of the GPU's memory, since the cuMemAlloc_v2 of libcuda", result.stderr)
        self.assert_gate_fails(get_built_path("cuda-late-all"))


run_tests()

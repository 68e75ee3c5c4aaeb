"""The labels, sites and counts that `stowage run` reports."""

import json
import os
import re
import shutil

from harness import (
    SOURCES,
    RunTestCase,
    find_marked_site,
    find_program,
    get_built_path,
    get_program_rows,
    run_tests,
    summarize_leaks,
)

WRAPPERS = [
    word
    for name in (
        "xmalloc",
        "allocate_inline",
        "allocate_with_alloca",
        "allocate_realigned",
        "allocate_recursively",
        "make_array",
    )
    for word in ("--wrapper", name)
]


class Sites(RunTestCase):
    def check_marked_leaks(self, program, source):
        self.run_and_compare(get_built_path(program), options=WRAPPERS)
        self.assert_leaks_as_marked(source, self.load_report())

    def test_optimised_c_reports_marked_leaks(self):
        self.check_marked_leaks("leaks", "leaks.c")

    def test_unoptimised_non_pie_c_reports_marked_leaks(self):
        self.check_marked_leaks("leaks-O0", "leaks.c")

    def test_hardened_c_without_plt_reports_marked_leaks(self):
        self.check_marked_leaks("leaks-hardened", "leaks.c")

    def test_clang_compiled_c_reports_marked_leaks(self):
        self.check_marked_leaks("leaks-clang", "leaks.c")

    def test_optimised_cpp_reports_marked_leaks(self):
        self.check_marked_leaks("leaks++", "leaks.cpp")

    def test_unoptimised_cpp_reports_marked_leaks(self):
        self.check_marked_leaks("leaks++-O0", "leaks.cpp")

    def test_fortran_reports_marked_leaks(self):
        self.run_command(find_program("gfortran"), "-g", "-O2", SOURCES / "leaks.f90", "-o", "solver")
        self.run_and_compare("./solver", options=("--wrapper", "Get_Array"))
        self.assert_leaks_as_marked("leaks.f90", self.load_report())

    def test_leak_totals_match_valgrind(self):
        for command in ([get_built_path("leaks")], [get_built_path("leaks++"), "no failures"]):
            log = self.run_command(find_program("valgrind"), "--undef-value-errors=no", *command).stderr
            totals = re.search(r"in use at exit: (\d+) bytes in (\d+) blocks", log.replace(",", ""))
            self.run_with_stowage(*command)
            rows = get_program_rows(self.load_report())
            self.assertEqual(
                (sum(row["bytes"] for row in rows), sum(row["count"] for row in rows)), (int(totals[1]), int(totals[2]))
            )

    def test_undeclared_wrapper_becomes_label(self):
        self.run_with_stowage(get_built_path("leaks"))
        self.assertIn(("xmalloc", 30, 300), summarize_leaks(self.load_report()))

    def test_recording_lists_wrappers_and_is_readable_without_binary(self):
        shutil.copy(get_built_path("leaks"), self.directory / "a name: é")
        result = self.run_with_stowage("--wrapper", " xmalloc() ", "--wrapper", "typo", "./a name: é")
        os.remove(self.directory / "a name: é")
        header = json.loads((self.directory / "run.jsonl").read_text().splitlines()[0])
        self.assertEqual(header["wrappers"], ["xmalloc", "typo"])
        self.assertIn(("leak_from_left", 5, 55), summarize_leaks(self.load_report()))
        self.assertEqual(re.findall(r'no allocation was seen in "(.*)"', result.stderr), ["typo"])

    def test_stripped_binary_reports_symbols_or_offsets(self):
        for flag, label in (("--strip-debug", "^leak_block$"), ("--strip-all", r"^bare\+0x\w+$")):
            self.run_command(find_program("strip"), flag, get_built_path("scenarios"), "-o", "bare")
            result = self.run_with_stowage("./bare", "leak_block")
            [row] = get_program_rows(self.load_report())
            self.assertRegex(row["label"], label)
            self.assertRegex(row["site"], r"^bare\+0x[0-9a-f]+$")
            self.assertIn("no debug information gives lines in bare: compile with -g", result.stderr)

    def test_separate_debug_file_is_used(self):
        self.run_command(find_program("objcopy"), "--only-keep-debug", get_built_path("leaks"), "bare.debug")
        self.run_command("objcopy", "-S", "--add-gnu-debuglink=bare.debug", get_built_path("leaks"), "bare")
        self.run_with_stowage(*WRAPPERS, "./bare")
        self.assert_leaks_as_marked("leaks.c", self.load_report())

    def test_rebuilt_binary_reports_offsets(self):
        shutil.copy(get_built_path("scenarios"), self.directory / "solver")
        result = self.run_with_stowage("sh", "-c", f"./solver leak_block; cp {get_built_path('leaks')} solver")
        self.assertIn("changed or removed during the run", result.stderr)
        self.assertRegex(get_program_rows(self.load_report())[0]["label"], r"^solver\+0x")

    def test_plugins_at_same_address_keep_distinct_labels(self):
        shutil.copy(get_built_path("libother.so"), self.directory / "libfirst.so")
        self.run_and_compare(get_built_path("scenarios"), "run_plugins", get_built_path("libfirst.so"), "./libfirst.so")
        self.assertEqual(
            summarize_leaks(self.load_report()),
            [("leak_in_first", 1, 70), ("leak_in_other", 1, 70), ("on_load", 2, 18)],
        )

    def test_runtime_blocks_are_grouped_by_library_and_pass_gate(self):
        self.run_and_compare(get_built_path("scenarios"), "run_threads", options=["--fail-on-leak"])
        libraries = [row["library"] for row in self.load_report()["live"]]
        self.assertIn("libc.so.6", libraries)
        self.assertEqual(len(libraries), len(set(libraries)))

    def test_libc_caches_are_not_attributed_to_caller(self):
        for function in "glob", "wordexp", "regcomp", "asprintf":
            with self.subTest(function):
                self.run_with_stowage(get_built_path("scenarios"), "fill_libc_cache", function)
                self.assertEqual(summarize_leaks(self.load_report()), [])

    def test_suppression_matches_symbolized_names(self):
        for pattern, status in (("x, lea?_block ", 0), ("scenarios.c:*", 0), ("other", 1)):
            result = self.run_with_stowage(
                "--fail-on-leak", get_built_path("scenarios"), "leak_block", STOWAGE_SUPPRESS=pattern
            )
            self.assertEqual(result.returncode, status, result.stderr)

    def test_site_table_overflow_counts_leak_but_not_runtime_block(self):
        result = self.run_with_stowage("--fail-on-leak", get_built_path("many-sites"))
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertRegex(result.stderr, "(?s)too many sites.*Leaked: 1000 bytes in 1 block")
        self.assertGreater((self.directory / "run.jsonl").read_text().count('"series"'), 65536)

    def test_peak_holders_are_summed_by_label_before_truncation(self):
        self.run_with_stowage(get_built_path("scenarios"), "hold_many_blocks")
        largest = self.load_report()["peak"][0]["holders"][0]
        self.assertEqual((largest["label"], largest["count"]), ("allocate_field", 64))

    def test_growth_is_found_by_steps(self):
        self.run_and_compare(get_built_path("scenarios"), "grow_each_step", options=("--step-on", "hypot"))
        report = self.load_report()
        [growth] = get_program_rows(report, "growing")
        self.assertEqual(report["steps"], 1000)
        self.assertEqual(os.path.basename(growth["site"]), find_marked_site("scenarios.c", "grows"))
        self.assertAlmostEqual(growth["since_step"], 300, delta=5)
        self.assertAlmostEqual(growth["bytes_per_step"], 48, delta=1)

    def test_steps_are_counted_in_plugins(self):
        self.run_and_compare(
            get_built_path("scenarios"),
            "run_plugins",
            get_built_path("libfirst.so"),
            get_built_path("libother.so"),
            options=("--step-on", "hypot"),
        )
        self.assertEqual(self.load_report()["steps"], 2)

    def test_uncalled_step_function_is_reported(self):
        result = self.run_with_stowage("--step-on", "MPI_Allreduce", get_built_path("scenarios"), "leak_block")
        self.assertIn('does not call "MPI_Allreduce"', result.stderr)


run_tests()

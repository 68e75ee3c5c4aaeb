"""`stowage run` does not change the behaviour of a program, including one that calls Stowage."""

import json
import signal

from harness import (
    INTERNAL_NAME_PATTERN,
    RunTestCase,
    find_marked_site,
    get_built_path,
    get_program_rows,
    run_tests,
    summarize_leaks,
)


class Behaviour(RunTestCase):
    def test_malloc_results_and_errno_match_glibc(self):
        result = self.run_and_compare(get_built_path("scenarios"), "print_semantics")
        self.assertEqual(get_program_rows(self.load_report()), [])
        self.assertIn("out of memory", result.stderr)
        self.assertNotRegex(result.stderr, INTERNAL_NAME_PATTERN)

    def test_fork_handler_can_wait_for_allocating_thread(self):
        self.run_and_compare(get_built_path("forker"))

    def test_library_constructor_can_call_stowage_before_initialization(self):
        self.run_and_compare(get_built_path("early-caller"))

    def test_intercepted_calls_preserve_dlerror(self):
        self.assertEqual(
            self.run_and_compare(get_built_path("scenarios"), "check_dlerror").stdout, "at first: 1\nthen: 1\n"
        )

    def test_dlsym_on_libc_handle_returns_intercepted_functions(self):
        self.run_and_compare(get_built_path("scenarios"), "call_libc_by_handle")
        self.assertEqual(summarize_leaks(self.load_report()), [("call_libc_by_handle", 1, 17)])

    def test_repeated_overflows_are_reported_in_bounded_memory(self):
        result = self.run_and_compare(get_built_path("scenarios"), "overflow_repeatedly")
        self.assertIn('write past the end of "overflow_by_one"', result.stderr)
        self.assertIn(find_marked_site("scenarios.c", "overrun"), result.stderr)
        self.assertLess(len(result.stderr.splitlines()), 50)
        lines = map(json.loads, (self.directory / "run.jsonl").read_text().splitlines())
        self.assertLess(max(line.get("reserved_bytes", 0) for line in lines), 16 << 20)

    def test_fault_report_fits_minimum_thread_stack(self):
        result = self.run_and_compare(get_built_path("scenarios"), "fault_on_small_stack")
        self.assertIn("write past the end", result.stderr)

    def test_double_free_aborts_and_reports_both_sites(self):
        result = self.run_and_compare(get_built_path("scenarios"), "free_twice", status=-signal.SIGABRT)
        self.assertIn('already released block "free_twice"', result.stderr)
        self.assertIn(find_marked_site("scenarios.c", "twice"), result.stderr)
        self.assertRegex(result.stderr, rf"the faulty call is at \S*{find_marked_site('scenarios.c', 'second_free')}\n")

    def test_abnormal_exit_flushes_recording(self):
        for ending, status in (
            ("fault", -signal.SIGSEGV),
            ("abort", -signal.SIGABRT),
            ("_exit", 0),
            ("raise", -signal.SIGTERM),
            ("kill", -signal.SIGKILL),
            ("quick_exit", 0),
        ):
            result = self.run_and_compare(get_built_path("scenarios"), "terminate_process", ending, status=status)
            self.assertIn('"leak_block"', result.stderr)
            self.assertEqual(summarize_leaks(self.load_report()), [("leak_block", 1, 4321)])
            self.assertFalse(self.load_report()["complete"])

    def test_spawned_child_and_last_exec_are_reported(self):
        self.run_and_compare(get_built_path("scenarios"), "spawn_and_exec")
        self.assertEqual(len(list(self.directory.glob("run*.jsonl"))), 2)
        self.assertEqual(summarize_leaks(self.load_report()), [("leak_block", 2, 8642)])

    def test_malloc_fails_at_space_limit(self):
        result = self.run_with_stowage(get_built_path("leaks"), STOWAGE_LIMIT="host=100MiB")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("over its limit", result.stderr)
        self.assertIn('"call_each_allocator"', result.stderr)

    def test_stowage_blocks_keep_labels_and_count_once(self):
        self.run_and_compare(get_built_path("converted"))
        report = self.load_report()
        self.assertEqual(
            summarize_leaks(report), [("main", 1, 300), ("own", 1, 90), ("pressure", 1, 800), ("table", 1, 600)]
        )
        self.assertLess(max(space["bytes"] for space in report["peak"]), 20000)

    def test_dump_lists_malloc_blocks_and_separates_runtime_blocks(self):
        self.run_with_stowage(get_built_path("converted"), DUMP="dump.jsonl")
        report = self.load_report("dump.jsonl")
        self.assertEqual(sorted(row["bytes"] for row in get_program_rows(report)), [90, 300, 600, 800])
        self.assertIn("libc.so.6", [row.get("library") for row in report["live"]])
        for row in get_program_rows(report):
            self.assertRegex(row["site"], r"converted\.c:\d+$")
            self.assertNotIn("+0x", row["label"])
        self.assertEqual(report["kept"], [])

    def test_free_of_stowage_block_is_reported(self):
        for reaction, status in (("abort", -signal.SIGABRT), ("Continue", 0)):
            result = self.run_with_stowage(get_built_path("converted"), "free", STOWAGE_ON_ERROR=reaction)
            self.assertEqual(result.returncode, status, result.stderr)
            self.assertIn('free() of "pressure" (host, 800 bytes)', result.stderr)


run_tests()

"""Correct programs that use unusual parts of the platform behave the same when they are tracked."""

from harness import STOWAGE, RunTestCase, get_built_path, get_program_rows, run_tests, summarize_leaks


class OwnAllocators(RunTestCase):
    def test_hooks_do_not_call_allocator_that_holds_its_lock(self):
        self.run_and_compare(get_built_path("strict"), options=["--fail-on-leak", "--wrapper", "map_*"])
        self.assertIn(("mmap", 1 << 20), [(row["space"], row["bytes"]) for row in self.load_report()["peak"]])

    def test_sized_frees_are_intercepted_when_linked(self):
        result = self.run_command(get_built_path("strict-all"), STOWAGE_LEAK_EXIT_CODE="9")
        self.assertEqual((result.returncode, result.stdout), (0, "done\n"), result.stderr)

    def check_untracked_child(self, name):
        command = ["sh", "-c", f'{get_built_path("leaks")} >/dev/null; "$0"; echo status $?', get_built_path(name)]
        result = self.run_and_compare(*command)
        self.assertIn("status 0", result.stdout)
        self.assertIn(f"malloc in {name}, which ran untracked", result.stderr)
        self.assertFalse(self.load_report()["complete"])
        result = self.run_with_stowage("--fail-on-leak", "env", get_built_path(name))
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertIn(f"malloc in {name}, which ran untracked", result.stderr)

    def test_child_with_static_allocator_is_coverage_gap(self):
        self.check_untracked_child("strict-static")

    def test_address_sanitized_child_is_coverage_gap(self):
        self.check_untracked_child("sanitized-address")

    def test_thread_sanitized_child_is_coverage_gap(self):
        self.check_untracked_child("sanitized-thread")

    def test_suppressed_child_is_no_coverage_gap(self):
        script = f"{get_built_path('strict-static')}; {get_built_path('strict')}"
        result = self.run_with_stowage("--fail-on-leak", "sh", "-c", script, STOWAGE_SUPPRESS="strict-static")
        self.assertEqual(result.returncode, 0, result.stderr)


class DeepBinding(RunTestCase):
    def check_plugin_is_tracked(self, **settings):
        result = self.run_and_compare(get_built_path("deep-host"), get_built_path("libdeep-plugin.so"), **settings)
        self.assertEqual(result.stdout, "plugin\n")
        self.assertNotIn("past the end", result.stderr)
        self.assert_leaks_as_marked("deep_binding.c", self.load_report())
        self.assertTrue(self.load_report()["complete"])

    def test_plugin_is_tracked(self):
        self.check_plugin_is_tracked()

    def test_plugin_from_dlmopen_is_tracked(self):
        self.check_plugin_is_tracked(USE_DLMOPEN="1")

    def test_plugin_from_looked_up_dlopen_is_tracked(self):
        self.check_plugin_is_tracked(USE_LIBC_HANDLE="1")

    def test_later_interposer_still_reaches_libc(self):
        self.check_plugin_is_tracked(LD_PRELOAD=get_built_path("libdeep-interposer.so"))

    def test_plugin_device_memory_is_tracked_on_simulated_runtime(self):
        self.run_and_compare(get_built_path("deep-host"), get_built_path("libdeep-hip.so"))
        self.assertIn(("replace_buffer", 1, 4096), summarize_leaks(self.load_report()))

    def test_plugin_is_tracked_when_linked(self):
        command = get_built_path("deep-host-all"), get_built_path("libdeep-plugin.so")
        result = self.run_command(*command, STOWAGE_LEAK_EXIT_CODE="9")
        self.assertEqual((result.returncode, result.stdout), (9, "plugin\n"), result.stderr)
        self.assertIn("77 bytes in 1 block", result.stderr)


class SmallStacks(RunTestCase):
    STACK_SIZE = "10240"

    def test_slow_paths_fit_small_fiber_stack(self):
        for scenario in "return", "exit", "fail":
            with self.subTest(scenario):
                self.run_and_compare(get_built_path("small-stack"), self.STACK_SIZE, scenario)
                self.assertEqual(summarize_leaks(self.load_report()), [("run_fiber", 1, 100)] * (scenario == "exit"))

    def test_slow_paths_fit_small_fiber_stack_when_linked(self):
        for scenario in "return", "exit", "fail":
            with self.subTest(scenario):
                result = self.run_command(get_built_path("small-stack-all"), self.STACK_SIZE, scenario)
                self.assertEqual(result.returncode, 0, result.stderr)
                self.assertEqual('"run_fiber"' in result.stderr, scenario != "return")

    def test_command_runs_under_small_stack_limit(self):
        program = get_built_path("small-stack"), self.STACK_SIZE, "exit"
        result = self.run_command("sh", "-c", 'ulimit -s 128; exec "$@"', "sh", STOWAGE, "run", *program)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("small_stack.c:", result.stderr)


class ReusedBlocks(RunTestCase):
    def test_stale_pointers_in_reused_block_hide_no_orphan(self):
        for row_count in 20, 1000:
            result = self.run_with_stowage("--fail-on-orphan", get_built_path("reused-block"), str(row_count))
            self.assertEqual(result.returncode, 1, result.stderr)
            self.assertEqual(sum(row["orphaned_count"] for row in get_program_rows(self.load_report())), row_count)


class Promotion(RunTestCase):
    def check_scenario(self, scenario):
        result = self.run_command(get_built_path("promotion"), scenario, STOWAGE_LEAK_EXIT_CODE="9")
        self.assertEqual((result.returncode, result.stdout, result.stderr), (0, "", ""))

    def test_foreach_visits_promoted_blocks_once(self):
        self.check_scenario("foreach")

    def test_lookup_retain_is_safe_during_free(self):
        self.check_scenario("free")

    def test_promoted_block_can_be_adopted(self):
        self.check_scenario("adopt")


run_tests()

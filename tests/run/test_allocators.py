"""Programs that use an allocator other than glibc's."""

import ctypes.util

from harness import RunTestCase, get_built_path, get_program_rows, run_tests, summarize_leaks


class Allocators(RunTestCase):
    def find_library(self, name):
        return ctypes.util.find_library(name) or self.skipTest(f"lib{name} is not installed")

    def check_preloaded(self, name):
        self.run_and_compare(get_built_path("operators"), LD_PRELOAD=self.find_library(name))
        self.assert_leaks_as_marked("operators.cpp", self.load_report())
        self.assertTrue(self.load_report()["complete"])
        self.run_and_compare(
            get_built_path("operators"), get_built_path("libnew-plugin.so"), LD_PRELOAD=self.find_library(name)
        )
        self.assertIn(("use_new", 1, 333), summarize_leaks(self.load_report()))
        # Pointers in the allocator's metadata and caches must not make a block reachable.
        self.run_with_stowage(get_built_path("orphans"), "lose", LD_PRELOAD=self.find_library(name))
        lost = {row["label"]: row["orphaned_count"] for row in get_program_rows(self.load_report())}
        self.assertEqual((lost["lose_halo"], lost["make_faces"], lost["hold_in_mapping"]), (200, 0, 0))

    def test_jemalloc_allocations_are_tracked(self):
        self.check_preloaded("jemalloc")

    def test_tcmalloc_allocations_are_tracked(self):
        self.check_preloaded("tcmalloc_minimal")

    def test_mimalloc_allocations_are_tracked(self):
        self.check_preloaded("mimalloc")

    def test_tbb_proxy_allocations_are_tracked(self):
        self.check_preloaded("tbbmalloc_proxy")

    def test_native_functions_accept_blocks_from_malloc(self):
        for name in "jemalloc", "tcmalloc_minimal", "mimalloc":
            with self.subTest(name):
                result = self.run_and_compare(get_built_path("native-frees"), LD_PRELOAD=self.find_library(name))
                self.assertNotIn("past the end", result.stderr)
                self.assertEqual(summarize_leaks(self.load_report()), [])
                # rallocx has no equivalent hook, so its blocks are a coverage gap.
                self.assertEqual("lacks the blocks from rallocx" in result.stderr, name == "jemalloc")

    def test_new_is_tracked_without_cxx_library(self):
        self.run_and_compare(get_built_path("operators-mimalloc"))
        self.assert_leaks_as_marked("operators.cpp", self.load_report())

    def test_operator_new_loaded_after_libc_gives_no_verdict(self):
        result = self.run_with_stowage("--fail-on-leak", get_built_path("operators-late"))
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertIn("lacks the blocks from operator new in libmimalloc", result.stderr)
        self.assertFalse(self.load_report()["complete"])

    def test_native_allocator_call_gives_no_verdict_unless_suppressed(self):
        result = self.run_with_stowage("--fail-on-leak", get_built_path("native-allocator"))
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertIn("lacks the blocks from mi_malloc in native-allocator", result.stderr)
        result = self.run_with_stowage(
            "--fail-on-leak", get_built_path("native-allocator"), STOWAGE_SUPPRESS="mi_malloc"
        )
        self.assertEqual(result.returncode, 0, result.stderr)


run_tests()

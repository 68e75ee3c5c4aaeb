"""Blocks from malloc: fault reports, lookups and memory overhead."""

import ctypes.util
import signal

from harness import RunTestCase, find_marked_site, get_built_path, run_tests, summarize_leaks

# Covers a tag with and without padding, a block that spans two bitmap words, both sides of the small/large boundary,
# and a chunk that glibc allocates with mmap.
SIZES = (0, 24, 100, 600, 1023, 1024, 5000, 1 << 20)


class Faults(RunTestCase):
    def run_fault(self, fault, size, amount=0, status=0, **settings):
        result = self.run_with_stowage("--quiet", get_built_path("misuse"), fault, str(size), str(amount), **settings)
        self.assertEqual(result.returncode, status, result.stderr)
        return result

    def assert_fault_reported(self, result, fault, size):
        self.assertRegex(result.stderr, rf'{fault} "allocate_target" \(host, (.* = )?{size} bytes\)')
        self.assertIn(find_marked_site("misuse.c", "victim"), result.stderr)

    def test_overflow_of_any_length_is_reported_and_run_continues(self):
        for size in SIZES:
            for length in 1, 8, 40:
                with self.subTest(size=size, length=length):
                    result = self.run_fault("overflow_block", size, length)
                    self.assert_fault_reported(result, "write past the end of", size)
                    self.assertIn(f"byte {size} was overwritten", result.stderr)
                    self.assertEqual(summarize_leaks(self.load_report()), [("allocate_target", 1, size + 200)])

    def test_overflow_into_tag_identifies_block_without_history(self):
        for size, length in (24, 8), (24, 16), (100, 40):
            self.assert_fault_reported(self.run_fault("overflow_old_block", size, length), "past the end of", size)

    def test_overflow_into_glibc_metadata_is_reported_before_abort(self):
        result = self.run_with_stowage(get_built_path("misuse"), "overflow_last_block", "50000", "200")
        self.assertIn('write past the end of "overflow_last_block"', result.stderr)

    def test_realloc_reports_overflow_and_preserves_contents(self):
        for size, length in (24, 1), (100, 40), (5000, 40):
            result = self.run_fault("overflow_and_realloc", size, length)
            self.assert_fault_reported(result, "past the end of", size)
            self.assertEqual(result.stderr.count("past the end"), 1)
            self.assertIn("kept 1", result.stdout)

    def test_underflow_is_reported_and_run_continues(self):
        for size in 24, 5000, 1 << 20:
            self.assert_fault_reported(self.run_fault("underflow_block", size, 8), "before the start of", size)

    def test_double_free_is_reported(self):
        cases = [(fault, size, 0) for fault in ("free_twice", "free_twice_uncached") for size in SIZES]
        cases += [
            ("free_twice_after_eviction", 40, 0),
            ("free_twice_uncached", 40, 1),
            ("free_twice_on_two_threads", 40, 0),
            ("realloc_freed_block", 40, 0),
        ]
        for fault, size, amount in cases:
            with self.subTest(fault=fault, size=size):
                result = self.run_fault(fault, size, amount, STOWAGE_ON_ERROR="continue")
                self.assert_fault_reported(result, "already released block", size)

    def test_free_of_interior_pointer_is_reported(self):
        self.run_fault("free_interior_pointer", 24, 16, status=-signal.SIGABRT)
        for size, offset in (24, 16), (600, 599), (1 << 20, 700000):
            result = self.run_fault("free_interior_pointer", size, offset, STOWAGE_ON_ERROR="continue")
            self.assert_fault_reported(result, f"{offset} bytes into", size)
            self.assertEqual(summarize_leaks(self.load_report()), [("allocate_target", 1, size + 200)])

    def test_valid_glibc_usage_reports_no_fault(self):
        for fault in "reuse_through_libc_alias", "fill_usable_size":
            for size in 24, 1000:
                self.assertEqual(self.run_fault(fault, size).stderr, "")

    def test_faults_are_reported_with_other_allocators(self):
        for name in "jemalloc", "tcmalloc_minimal", "mimalloc":
            library = ctypes.util.find_library(name)
            if not library:
                self.skipTest(f"{name} is not installed")
            with self.subTest(name):
                self.assert_fault_reported(self.run_fault("overflow_block", 24, 8, LD_PRELOAD=library), "end of", 24)
                result = self.run_fault("free_twice_uncached", 24, status=-signal.SIGABRT, LD_PRELOAD=library)
                self.assert_fault_reported(result, "already released block", 24)

    def test_failed_realloc_preserves_block(self):
        for size, new_size in (100, 2 << 20), (5000, 2 << 20):
            result = self.run_fault("realloc_beyond_limit", size, new_size, STOWAGE_LIMIT="host=1MiB")
            self.assertIn("refused 1", result.stdout)
            self.assertIn("over its limit", result.stderr)
            self.assertEqual(
                summarize_leaks(self.load_report()), [("allocate_target", 1, size), ("allocate_target", 1, size + 200)]
            )

    def test_debug_mode_fills_new_blocks_and_detects_use_after_free(self):
        result = self.run_fault("read_new_and_write_freed", 100, STOWAGE_DEBUG="1", STOWAGE_ON_ERROR="continue")
        self.assertIn("new 255", result.stdout)
        self.assertIn("write after release", result.stderr)


class Lookups(RunTestCase):
    def test_lookup_functions_accept_malloc_blocks(self):
        result = self.run_with_stowage("--quiet", get_built_path("block-lookup"))
        self.assertEqual((result.returncode, result.stdout, result.stderr), (0, "began\nended\n", ""))
        self.assertEqual(summarize_leaks(self.load_report()), [])


class Memory(RunTestCase):
    def measure_both(self, *workload):
        """Returns the value that `workload` prints in a plain run, and under `stowage run`."""
        command = [get_built_path("footprint"), *map(str, workload)]
        return float(self.run_command(*command).stdout), float(self.run_with_stowage(*command).stdout)

    def test_small_block_memory_overhead_is_bounded(self):
        for size, max_ratio in (24, 1.55), (56, 1.3):
            plain, tracked = self.measure_both("measure_small_nodes", size, 3000000)
            self.assertLessEqual(tracked, max_ratio * plain)

    def test_malloc_trim_releases_memory(self):
        plain, tracked = self.measure_both("measure_after_trim", 100000, 2000)
        self.assertLessEqual(tracked, plain + 16)

    def test_untouched_arrays_are_not_resident(self):
        plain, tracked = self.measure_both("measure_untouched", 40 << 20, 500)
        self.assertLessEqual(tracked, plain + 24)

    def test_equal_arrays_do_not_share_a_cache_set(self):
        for size in 4096, 65536:
            self.assertLessEqual(self.measure_both("count_cache_collisions", size, 40)[1], 8)


run_tests()

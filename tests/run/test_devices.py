"""Device memory: OpenMP offload to the CPU, Kokkos, and CUDA and HIP on simulated drivers."""

import os

from harness import INTERNAL_NAME_PATTERN, RunTestCase, find_marked_site, get_built_path, get_program_rows, run_tests


def get_peak_bytes(report):
    return {space["space"]: space["bytes"] for space in report["peak"]}


class Devices(RunTestCase):
    def test_omp_data_left_mapped_is_reported_as_leak(self):
        self.run_and_compare(get_built_path("offload"))
        report = self.load_report()
        self.assert_leaks_as_marked("offload.c", report)
        self.assertEqual(get_peak_bytes(report)["omp:0"], 40000300)
        self.assertLess(get_peak_bytes(report)["host"], 16 << 20)

    def test_pool_chunks_on_omp_device_are_not_counted(self):
        get_built_path("libstowage-omp.so", "lib/stowage")
        self.run_and_compare(get_built_path("converted"), "omp:0")
        self.assertEqual(get_peak_bytes(self.load_report())["omp:0"], 4000)
        self.assertLess(get_peak_bytes(self.load_report())["malloc"], 2 << 20)

    def test_tracking_device_loads_no_space_module(self):
        first, second = self.run_and_compare(get_built_path("mapped")).stdout.split()
        self.assertEqual(first, second)
        self.assert_leaks_as_marked("mapped.c", self.load_report())

    def test_intercepted_device_opens_on_first_use(self):
        get_built_path("libstowage-omp.so", "lib/stowage")
        self.assertIn("0 7\n", self.run_and_compare(get_built_path("mapped"), "omp:0").stdout)
        self.assertEqual(get_peak_bytes(self.load_report())["omp:0"], 2097152 + 1000)

    def test_exceeded_device_limit_warns_once_and_tracks_block(self):
        for program, source in ("mapped", "mapped.c"), ("offload", "offload.c"):
            result = self.run_with_stowage("--fail-on-leak", get_built_path(program), STOWAGE_LIMIT="omp=1MiB")
            self.assertEqual(result.returncode, 1, result.stderr)
            self.assert_leaks_as_marked(source, self.load_report())
            self.assertRegex(result.stderr, f'omp:0 went over its limit of 1048576 .*"main" at .*{program}')
            self.assertEqual(result.stderr.count("went over"), 1)
            self.assertNotRegex(result.stderr, INTERNAL_NAME_PATTERN + "|refused|rejected")

    def test_in_process_messages_symbolize_intercepted_blocks_and_spaces(self):
        get_built_path("libstowage-omp.so", "lib/stowage")
        result = self.run_with_stowage("--quiet", get_built_path("mapped"), "omp:0", STOWAGE_LIMIT="omp=1MiB")
        self.assertIn('2097152 bytes in 1 block: "main"', result.stderr)
        self.assertRegex(result.stderr, r'"main" \(omp:0, .* allocated at \S*mapped.c:\d+')
        self.assertIn("(malloc, ", result.stderr)
        self.assertNotRegex(result.stderr, INTERNAL_NAME_PATTERN)

    def test_getenv_supplies_kokkos_tool_unless_user_sets_one(self):
        for setting, expected_output in (
            ("", "- libstowage_all.so.1"),
            ("KOKKOS_TOOLS_LIBS=a", "- a"),
            ("KOKKOS_PROFILE_LIBRARY=b", "b -"),
        ):
            result = self.run_with_stowage("sh", "-c", f"{setting} {get_built_path('tool-variable')}")
            self.assertEqual(result.stdout, expected_output + "\n")

    def test_kokkos_views_keep_labels_and_count_once(self):
        self.run_and_compare(get_built_path("views"))
        report = self.load_report()
        [view] = [row for row in get_program_rows(report) if row["bytes"] > 1000]
        self.assertEqual(
            (view["label"], view["space"], view["bytes"], os.path.basename(view["site"])),
            ("temperature", "host", 800000, find_marked_site("views.cpp", "view")),
        )
        self.assertAlmostEqual(get_peak_bytes(report)["host"], 4800000, delta=200000)

    def check_cuda(self, program):
        self.assertEqual(self.run_and_compare(get_built_path(program)).stdout, "0 2\n")
        self.assert_leaks_as_marked("cuda.c", self.load_report())
        self.assertEqual(get_peak_bytes(self.load_report())["cuda:1"], 65000)

    def test_shared_cudart_allocations_are_tracked_in_simulation(self):
        self.check_cuda("cuda-shared")

    def test_static_cudart_allocations_are_tracked_in_simulation(self):
        self.check_cuda("cuda-static")

    def test_blocks_freed_by_openmp_at_exit_are_leaks_in_simulation(self):
        self.run_and_compare(get_built_path("ompt-runtime"))
        self.assert_leaks_as_marked("ompt_runtime.c", self.load_report())

    def test_hip_allocations_are_tracked_in_simulation(self):
        self.assertEqual(self.run_and_compare(get_built_path("hip")).stdout, "0 2\n")
        self.assert_leaks_as_marked("hip.c", self.load_report())
        self.assertEqual(get_peak_bytes(self.load_report())["hip:1"], 65000)

    def test_pool_chunks_in_hip_are_not_counted_in_simulation(self):
        get_built_path("libstowage-hip.so", "lib/stowage")
        directory = os.path.dirname(get_built_path("libamdhip64.so.7", "tests/spaces/sim/hip7"))
        self.run_and_compare(get_built_path("converted"), "hip:0", LD_LIBRARY_PATH=directory)
        self.assertEqual(get_peak_bytes(self.load_report())["hip:0"], 4000)

    def test_pool_chunks_in_cuda_are_not_counted_in_simulation(self):
        self.run_and_compare(
            get_built_path("converted"), "cuda:0", LD_LIBRARY_PATH=os.path.dirname(get_built_path("libcuda.so.1"))
        )
        self.assertEqual(get_peak_bytes(self.load_report())["cuda:0"], 4000)


run_tests()

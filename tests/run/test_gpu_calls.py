"""The intercepted calls of CUDA and HIP, on the simulated drivers."""

import json
import os

from harness import STOWAGE, RunTestCase, find_marked_site, get_built_path, get_program_rows, run_tests

MIB = 1 << 20


def get_site(marker):
    return find_marked_site("gpu_calls.c", marker)


class VendorTests:
    """The tests that apply to both vendors. `vendor` is the prefix of the names of its spaces."""

    def run_scenario(self, *arguments, options=(), **settings):
        program = get_built_path(f"{self.vendor}-calls")
        return self.run_and_compare(program, *arguments, options=("--step-on", "fflush", *options), **settings)

    def assert_live_blocks(self, expected, key="bytes"):
        """`expected` maps the marker of each site to its device and the value of `key`."""
        rows = get_program_rows(self.load_report())
        self.assertCountEqual(
            [(os.path.basename(row["site"]), row["space"], row["count"], row[key]) for row in rows],
            [(get_site(marker), f"{self.vendor}:{device}", 1, size) for marker, (device, size) in expected.items()],
        )

    def check_handles(self, scenario, expected):
        for arguments, status in ((), 0), (("lose",), 1):
            program = get_built_path(f"{self.vendor}-calls")
            result = self.run_with_stowage("--fail-on-orphan", program, scenario, *arguments)
            self.assertEqual(result.returncode, status, result.stderr)
            self.assert_live_blocks(expected, "orphaned_bytes" if status else "bytes")

    def test_async_block_belongs_to_device_of_stream_or_pool(self):
        self.run_scenario("async")
        self.assert_live_blocks({"stream": (1, 1000), "pool": (1, 2000)})

    def test_failed_free_keeps_block_unless_driver_has_shut_down(self):
        self.run_scenario("failed-free")
        self.assert_live_blocks({"unfreed": (0, 1024)})

    def test_virtual_memory_lives_while_it_has_handle_or_mapping(self):
        self.check_handles("virtual", {"unmapped": (1, 2 * MIB), "mapped": (1, 4 * MIB)})

    def test_arrays_are_counted_and_held_by_their_handles(self):
        sizes = {"array": 8000, "volume": 128, "mipmap": 2 * (64 + 8 + 2 + 1), "pitched": 3 * 512}
        if self.vendor == "hip":
            sizes |= {"hip-array": 28, "hip-volume": 600, "hip-mipmap": 4 * (150 + 10), "hip-3d": 15 * 512}
        self.check_handles("arrays", {marker: (0, size) for marker, size in sizes.items()})

    def test_graph_memory_is_counted_from_launch_until_free(self):
        self.run_scenario("graphs")
        self.assert_live_blocks({"relaunched": (0, 2000)} | ({"node": (1, 5000)} if self.vendor == "cuda" else {}))
        peaks = {row["space"]: row["bytes"] for row in self.load_report()["peak"]}
        self.assertEqual(peaks[f"{self.vendor}:0"], 32000)

    def test_failed_allocation_is_reported_with_holders(self):
        result = self.run_scenario("fill")
        self.assertIn("full at step 148", result.stdout)
        [failure] = self.load_report()["refused"]
        self.assertEqual(
            (failure["space"], failure["step"], failure["bytes"], os.path.basename(failure["site"])),
            (f"{self.vendor}:0", 148, (16 << 30) // 150, get_site("filler")),
        )
        self.assertRegex(result.stderr, rf'in 148 blocks: "fill_device" at \S*{get_site("filler")}')

    def test_forecast_includes_rounding_by_driver(self):
        self.run_scenario("leak")
        report = self.load_report()
        self.assertEqual(report["forecast"][0]["what"], f"{self.vendor}:0")
        self.assertAlmostEqual(report["forecast"][0]["step"], 455, delta=15)
        [device] = report["devices"]
        block_count = device["used_bytes"] // (36 * MIB)
        self.assertGreater(block_count, 50)
        self.assertEqual(
            device,
            {
                "space": f"{self.vendor}:0",
                "rank": 0,
                "capacity_bytes": 16 << 30,
                "used_bytes": block_count * 36 * MIB,
                "used_scope": "device",
                "tracked_bytes": block_count * (34 * MIB + 512),
                "untracked": None,
            },
        )

    def test_untracked_growth_is_reported_and_fails_gate(self):
        result = self.run_scenario("untracked")
        self.assertIn(f"memory on {self.vendor}:0 that Stowage does not track", result.stderr)
        self.assertRegex(result.stderr, rf"of 16.0 GiB on {self.vendor}:0, used by all its processes; 64.0 MiB tracked")
        [device] = self.load_report()["devices"]
        self.assertAlmostEqual(device["untracked"]["bytes_per_step"], 4 * MIB, delta=MIB)
        for options, status in ([], 1), (["--min-growth", "1GiB"], 0):
            result = self.run_command(STOWAGE, "report", "--fail-on-growth", *options, "run.jsonl")
            self.assertEqual(result.returncode, status, result.stderr)

    def test_sampling_invalidates_no_capture_and_activates_no_device(self):
        self.assertEqual(self.run_scenario("capture").stdout, "device 1 is active: 0\n")
        self.assertEqual([device["space"] for device in self.load_report()["devices"]], [f"{self.vendor}:0"])

    def test_guard_changes_no_size_and_invalidates_no_capture(self):
        result = self.run_scenario("in-bounds", options=["--fail-on-leak"])
        self.assertNotIn("past the end", result.stderr)

    def test_overflow_by_pending_kernel_is_reported_on_free(self):
        result = self.run_with_stowage(get_built_path(f"{self.vendor}-calls"), "overflow")
        self.assertRegex(
            result.stderr,
            rf"(?s)write past the end of .*{self.vendor}:0.*{get_site('guarded')}"
            rf".*byte 4003 was overwritten, found on free at \S*{get_site('checked')}",
        )


class Cuda(VendorTests, RunTestCase):
    vendor = "cuda"

    def test_nvml_excludes_other_processes_unless_pid_is_unknown(self):
        directory = os.path.dirname(get_built_path("libnvidia-ml.so.1", "tests/run/nvml"))
        self.run_scenario("shared", LD_LIBRARY_PATH=directory)
        [device] = self.load_report()["devices"]
        self.assertEqual((device["used_scope"], device["used_bytes"], device["untracked"]), ("process", 64 * MIB, None))
        self.run_scenario("shared", LD_LIBRARY_PATH=directory, SIM_PID_NAMESPACE="1")
        [device] = self.load_report()["devices"]
        self.assertEqual(device["used_scope"], "device")
        self.assertIsNotNone(device["untracked"])

    def record_ranks(self, *scenarios, **settings):
        for rank, scenario in enumerate(scenarios):
            self.run_scenario(scenario, **settings)
            header, body = (self.directory / "run.jsonl").read_text().split("\n", 1)
            header = json.dumps(json.loads(header) | {"rank": rank})
            (self.directory / f"rank{rank}.jsonl").write_text(f"{header}\n{body}")
        return self.load_report("rank*.jsonl")

    def test_blocks_of_another_rank_on_device_are_not_untracked_growth(self):
        report = self.record_ranks("leak", "shared")
        self.assertEqual([(row["rank"], row["untracked"]) for row in report["devices"]], [(0, None), (1, None)])

    def test_forecast_sums_ranks_on_one_device(self):
        directory = os.path.dirname(get_built_path("libnvidia-ml.so.1", "tests/run/nvml"))
        report = self.record_ranks("leak", "leak", LD_LIBRARY_PATH=directory)
        self.assertAlmostEqual(report["forecast"][0]["step"], 455 / 2, delta=15)

    def test_library_blocks_belong_to_program_except_on_first_use(self):
        result = self.run_with_stowage("--fail-on-orphan", get_built_path("library-calls"))
        self.assertEqual(result.returncode, 1, result.stderr)
        report = self.load_report()
        self.assert_leaks_as_marked("gpu_libraries.cpp", report)
        self.assertEqual([row["orphaned_bytes"] for row in get_program_rows(report) if row["orphaned_count"]], [3000])


class Hip(VendorTests, RunTestCase):
    vendor = "hip"

    def test_failed_allocation_keeps_last_error_before_rocm_7(self):
        self.assertIn("last error 2", self.run_and_compare(get_built_path("hip6-calls"), "fill").stdout)


run_tests()

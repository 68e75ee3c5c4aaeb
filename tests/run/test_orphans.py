"""Orphaned and reachable blocks, under `stowage run` and in `stowage report`."""

import json
import signal

from harness import SOURCES, STOWAGE, RunTestCase, find_program, get_built_path, get_program_rows, run_tests

EXPECTED_ORPHANS = {
    "lose_halo": (200, 100000),
    "lose_cycle": (2, 80),
    "make_row": (6, 462),
    "lose_in_thread": (1, 66),
    "main": (1, 200000),
}
EXPECTED_HOLDERS = {
    "make_mesh": ["solver_state"],
    "make_faces": ["solver_state", "make_mesh"],
    "add_to_cache": ["solver_state"],
    "make_scratch": ["thread-local"],
    "hold_until_exit": ["stack"],
    "hold_in_mapping": ["untracked"],
}


def get_orphan_totals(report):
    return {
        row["label"]: (row["orphaned_count"], row["orphaned_bytes"])
        for row in get_program_rows(report)
        if row["orphaned_count"]
    }


def get_holders(report, key="live"):
    return {row["label"]: row["held_by"] for row in get_program_rows(report, key) if "held_by" in row}


class Orphans(RunTestCase):
    def run_scenario(self, *scenario, status=0, options=("--fail-on-orphan",), **settings):
        result = self.run_with_stowage(*options, "--step-on", "sleep", get_built_path("orphans"), *scenario, **settings)
        self.assertEqual(result.returncode, status, result.stderr)
        return result.stderr

    def get_report_status(self, *arguments):
        return self.run_command(STOWAGE, "report", *arguments).returncode

    def test_report_lists_orphans_first_and_holders_of_reachable_blocks(self):
        self.assertRegex(
            self.run_scenario("lose", status=1),
            r'(?s)Leaked: .*\n orphaned: 300608 bytes in 210 blocks\n[^\n]*"lose_halo".*'
            r'"main"[^\n]*until it returned\n still reachable: 209196 bytes in 205 blocks\n'
            r'.*"make_faces"[^\n]*, held by solver_state > "make_mesh"\n',
        )
        report = self.load_report()
        self.assertEqual((report["orphans_judged"], report["last_search_step"]), (True, None))
        self.assertEqual(get_orphan_totals(report), EXPECTED_ORPHANS)
        self.assertEqual(get_holders(report), EXPECTED_HOLDERS)
        self.assertEqual(get_holders(report, "growing"), {"add_to_cache": ["solver_state"]})
        self.assertEqual(self.get_report_status("--fail-on-orphan", "run.jsonl"), 1)

    def test_reachable_blocks_are_leaks_but_not_orphans(self):
        self.assertIn("Leaked: 209196 bytes in 205 blocks\n all still reachable:\n", self.run_scenario())
        self.assertEqual(self.get_report_status("--fail-on-orphan", "run.jsonl"), 0)
        self.assertEqual(self.get_report_status("--fail-on-leak", "run.jsonl"), 1)

    def test_fortran_main_program_array_is_listed_last(self):
        for debug_flag, name in ("-g", "model"), ("-g0", "MAIN__"):
            self.run_command(find_program("gfortran"), debug_flag, SOURCES / "orphans.f90", "-o", "model")
            self.assertRegex(
                self.run_with_stowage("./model").stderr,
                rf'all orphaned:\n.*"lose"[^,\n]*\n.*\n.*"{name}".*until it returned\n',
            )

    def test_suppressed_orphans_pass_gate(self):
        self.run_scenario("lose", STOWAGE_SUPPRESS="lose_*,make_row,main")

    def test_orphan_gate_gives_no_verdict_without_scan(self):
        for scenario, settings, cause in (
            ([], {"STOWAGE_ORPHANS": "off"}, "no search was made"),
            (["private"], {}, "ptrace is not allowed"),
        ):
            self.assertRegex(
                self.run_scenario(*scenario, status=2, **settings),
                f"(?s) orphans not judged: [^\n]*{cause}.*no verdict",
            )
            self.assertFalse(self.load_report()["orphans_judged"])

    def test_dump_and_diff_report_orphans_and_holders(self):
        self.run_scenario(
            "lose",
            "signals",
            options=(),
            STOWAGE_ORPHANS="dumps",
            STOWAGE_DUMP_SIGNAL="USR1",
            STOWAGE_DUMP_PATH="dump.jsonl",
        )
        report = self.load_report("dump.1.jsonl")
        self.assertEqual(get_holders(report), {**EXPECTED_HOLDERS, "main": ["stack"]})
        self.assertEqual(get_orphan_totals(report)["lose_halo"], (100, 50000))
        lines = map(json.loads, (self.directory / "dump.1.jsonl").read_text().splitlines())
        self.assertEqual(sum(line["size"] for line in lines if line.get("orphan")), 50608)
        self.assertEqual(self.get_report_status("--fail-on-orphan", "dump.1.jsonl"), 1)

        both = "dump.1.jsonl", "dump.2.jsonl"
        self.assertRegex(
            self.run_command(STOWAGE, "diff", *both).stdout,
            r'"add_to_cache".*, held by solver_state\n.*"lose_halo".*\+50000 bytes orphaned\n',
        )
        cache, halo = json.loads(self.run_command(STOWAGE, "diff", "--json", *both).stdout)["live"]
        self.assertEqual(cache["held_by"], ["solver_state"])
        self.assertEqual((halo["orphaned_bytes_before"], halo["orphaned_bytes_after"]), (50000, 100000))

    def test_dump_skips_scan_by_default(self):
        self.run_scenario("lose", "signals", options=(), STOWAGE_DUMP_SIGNAL="USR1", STOWAGE_DUMP_PATH="dump.jsonl")
        self.assertFalse(self.load_report("dump.1.jsonl")["orphans_judged"])
        self.assertEqual(self.get_report_status("--fail-on-orphan", "dump.1.jsonl"), 2)

    def test_killed_run_reports_last_scan_without_reachability(self):
        for scenario, lost, note in (["lose"], 180, "more"), ([], 0, "no orphans then"):
            output = self.run_scenario(*scenario, "killed", status=-signal.SIGKILL, STOWAGE_ORPHANS="60")
            self.assertIn(f" last searched in step 179: {note}", output)
            self.assertNotIn("reachable", output)
            report = self.load_report()
            self.assertEqual(report["last_search_step"], 179)
            self.assertEqual(get_orphan_totals(report).get("lose_halo", (0, 0)), (lost, 500 * lost))
            self.assertEqual(get_holders(report, "growing")["add_to_cache"], ["solver_state"])

    def check_orphans(self, program, argument, status, expected):
        """`expected` lists the space and the orphaned bytes of each of the program's entries that has orphans."""
        result = self.run_with_stowage("--fail-on-orphan", get_built_path(program), *filter(None, [argument]))
        self.assertEqual(result.returncode, status, result.stderr)
        rows = get_program_rows(self.load_report())
        actual = [(row["space"], row["orphaned_bytes"]) for row in rows if row.get("orphaned_count")]
        self.assertCountEqual(actual, expected)
        return result.stderr

    def test_sbrk_memory_holds_blocks_but_freed_heap_memory_does_not(self):
        self.check_orphans("break-memory", None, 0, [])
        self.check_orphans("break-memory", "lose", 1, [("host", 8 * 77)])

    def test_dead_frames_of_threads_without_guard_page_hide_no_orphan(self):
        self.check_orphans("thread-stacks", None, 1, [("host", 200 * 1000)])

    def test_simulated_driver_does_not_hold_device_memory(self):
        expected = [("cuda:0", 1000), ("cuda-managed:0", 2000), ("cuda-pinned:0", 3000)]
        self.check_orphans("device-orphans", "lost", 1, expected)

    def test_program_memory_holds_simulated_device_memory(self):
        for mode in "global", "thread-local", "heap", "mapping", "pinned", "raw-mapping":
            with self.subTest(mode):
                self.check_orphans("device-orphans", mode, 0, [])

    def test_simulated_device_memory_with_unknown_holder_gives_no_verdict(self):
        output = self.check_orphans("device-orphans", "unreferenced-raw-mapping", 2, [])
        self.assertIn("orphans not judged: a device block is reachable only through memory", output)

    def test_omp_mapping_is_held_only_if_its_host_memory_is(self):
        self.check_orphans("mapped-orphans", None, 0, [])
        self.check_orphans("mapped-orphans", "lose", 1, [("host", 2400), ("omp:0", 2400), ("omp:0", 50)])


run_tests()

"""Call stacks under `stowage run`, in reports made from its recording, and in a linked program."""

import json
import re

from harness import STOWAGE, RunTestCase, find_marked_site, find_program, get_built_path, get_program_rows, run_tests


def get_function_names(caller):
    return [link["function"] for link in caller["stack"]]


def sum_callers_through(row, function):
    """Returns (bytes, count, is_exact) summed over the callers of `row` whose stack contains `function`."""
    found = [caller for caller in row["callers"] if function in get_function_names(caller)]
    return (
        sum(caller["bytes"] for caller in found),
        sum(caller["count"] for caller in found),
        all(caller["exact"] for caller in found),
    )


class UnderRun(RunTestCase):
    def run_callers(self, *arguments, options=()):
        self.result = self.run_with_stowage(*options, "--", get_built_path("callers"), *arguments)
        self.assertEqual(self.result.returncode, 0, self.result.stderr)
        self.report = self.load_report()
        (row,) = get_program_rows(self.report)
        self.assertEqual(row["label"], "xmalloc")
        if row["callers"]:
            for key in ("bytes", "count"):
                self.assertEqual(sum(caller[key] for caller in row["callers"]), row[key])
        return row

    def run_on_recording(self, *arguments):
        result = self.run_command(STOWAGE, *arguments, "run.jsonl")
        self.assertEqual(result.returncode, 0, result.stderr)
        return result

    def test_nearest_callers_are_exact_at_hot_site(self):
        row = self.run_callers("steps", "1", options=("--step-on", "usleep"))
        self.assertEqual(sum_callers_through(row, "leak_small_block"), (12800, 400, True))
        self.assertEqual(
            get_function_names(row["callers"][0]),
            ["xmalloc", "allocate_at_depth", "allocate_at_depth", "leak_small_block", "run_steps", "main"],
        )
        self.assertIn(f"leak_small_block ({find_marked_site('callers.c', 'leaker')})", self.result.stderr)
        (holder,) = [each for each in self.report["peak"][0]["holders"] if each["label"] == "xmalloc"]
        self.assertGreater(sum_callers_through(holder, "leak_small_block")[1], 380)

    def test_growth_lists_only_growing_callers(self):
        self.run_callers("steps", "1", options=("--step-on", "usleep"))
        (growing_row,) = get_program_rows(self.report, "growing")
        (caller,) = growing_row["callers"]
        self.assertIn("leak_small_block", get_function_names(caller))
        self.assertAlmostEqual(caller["bytes"], 12800, delta=200)

    def test_sampling_finds_slow_leak_among_hot_allocations(self):
        row = self.run_callers("steps", "20", options=("--step-on", "usleep"))
        size, _, exact = sum_callers_through(row, "leak_small_block")
        self.assertEqual((size, exact), (12800, False))
        self.assertRegex(self.result.stderr, r"(?s)~12.5 KiB[^~]*leak_small_block[^~]*estimated")

    def test_sampled_stacks_are_estimates_and_large_blocks_are_exact(self):
        row = self.run_callers("two", "12")
        self.assertEqual(sum_callers_through(row, "leak_large_block"), (100000, 1, True))
        for function, count in (("leak_from_first", 100000), ("leak_from_second", 25000)):
            self.assertAlmostEqual(sum_callers_through(row, function)[1], count, delta=count / 6)
            self.assertFalse(sum_callers_through(row, function)[2])

    def test_stacks_all_is_exact_and_stacks_none_keeps_totals(self):
        row = self.run_callers("two", "12", options=("--stacks", "all"))
        self.assertEqual(sum_callers_through(row, "leak_from_second"), (800000, 25000, True))
        row = self.run_callers("two", "12", options=("--stacks", "NONE"))
        self.assertEqual((row["count"], row["callers"]), (125001, []))
        self.assertEqual(self.run_with_stowage("--stacks", "some", "true").returncode, 2)

    def test_full_stack_table_still_records_late_caller(self):
        row = self.run_callers("tree", "17")
        self.assertEqual(sum_callers_through(row, "leak_small_block"), (32, 1, True))
        self.assertLess((self.directory / "run.jsonl").stat().st_size, 4 << 20)
        self.assertLess(len(self.result.stderr.splitlines()), 70)

    def test_unwinding_stops_at_thread_and_coroutine_entry(self):
        stacks = sorted(get_function_names(caller) for caller in self.run_callers("thread")["callers"])
        self.assertEqual(
            [stack[:4] for stack in stacks],
            [
                ["xmalloc", "allocate_at_depth", "leak_from_first", "run_thread"],
                ["xmalloc", "allocate_at_depth", "leak_small_block", "leak_in_coroutine"],
            ],
        )
        self.assertEqual(len(stacks[0]), 4)

    def test_wrapper_option_gives_same_sites_in_run_and_report(self):
        self.run_callers("steps", "1")
        lines = map(json.loads, (self.directory / "run.jsonl").read_text().splitlines())
        address = next(
            line["address"] for line in lines if line["type"] == "frame" and line["places"][0]["function"] == "xmalloc"
        )
        options = ("--wrapper", address, "--wrapper", "allocate_at*")
        later = json.loads(self.run_on_recording("report", "--json", *options).stdout)
        self.assertIn(
            '"leak_once"',
            self.run_on_recording("diff", *options, "run.jsonl").stdout + self.run_on_recording("top", *options).stdout,
        )
        self.assertIn("had no effect", self.run_on_recording("report", "--wrapper", "absent").stderr)
        self.run_with_stowage(*options, get_built_path("callers"), "steps", "1")
        for report in (later, self.load_report()):
            self.assertEqual(
                [(row["label"], row["bytes"]) for row in get_program_rows(report)],
                [("leak_small_block", 12800), ("leak_once", 4000)],
            )
            self.assertTrue(get_program_rows(report)[0]["site"].endswith(find_marked_site("callers.c", "leaker")))

    def test_exports_contain_complete_stacks(self):
        self.run_callers("steps", "1")
        self.assertRegex(
            self.run_on_recording("export", "--format", "folded").stdout,
            r"host;main;run_steps;leak_small_block;allocate_at_depth;allocate_at_depth;"
            r"xmalloc;\S*callers.c:\d+ 12800\n",
        )
        (self.directory / "massif").write_text(self.run_on_recording("export", "--format", "massif").stdout)
        printed = self.run_command(find_program("ms_print"), "massif")
        self.assertEqual(printed.returncode, 0, printed.stderr)
        self.assertRegex(printed.stdout, r"\(12,800B\) 0x0: leak_small_block")

    def test_reloaded_plugins_keep_stacks_without_memory_growth(self):
        result = self.run_with_stowage(
            get_built_path("callers"),
            "reload",
            "2000",
            get_built_path("libworker-a.so"),
            get_built_path("libworker-b.so"),
        )
        self.assertLess(int(result.stdout), 100, result.stderr)
        found = {
            row["label"]: (row["bytes"], [get_function_names(caller) for caller in row["callers"]])
            for row in get_program_rows(self.load_report())
        }
        self.assertEqual(
            found,
            {
                name: (size, [[name, "run_plugin", "reload_plugins", "main"]])
                for name, size in (("allocate_alpha", 5000), ("allocate_beta", 3000))
            },
        )

    def test_split_dwarf_symbolizes_inlined_functions(self):
        self.run_with_stowage("--wrapper", "make_array", get_built_path("leaks++-split"))
        self.assert_leaks_as_marked("leaks.cpp", self.load_report())

    def test_missing_dwo_file_is_reported(self):
        (self.directory / "split.c").write_text("#include <stdlib.h>\nint main() { return !malloc(9); }")
        self.run_command(find_program("gcc"), "-g", "-gsplit-dwarf", "-c", "split.c")
        self.run_command("gcc", "split.o", "-o", "split")
        self.assertNotIn(".dwo", self.run_with_stowage("./split").stderr)
        (self.directory / "split.dwo").unlink()
        self.assertIn("a .dwo file of split was not found", self.run_with_stowage("./split").stderr)


class Linked(RunTestCase):
    def run_linked(self, *arguments, **settings):
        return self.run_command(get_built_path("linked"), *arguments, **settings).stderr

    def make_site_pattern(self, name):
        return r"\S*" + re.escape(find_marked_site("linked.c", name))

    def test_stacks_are_recorded_only_for_matching_labels(self):
        printed = self.run_linked(STOWAGE_STACKS="me*", STOWAGE_RECORD="run.jsonl")
        self.assertRegex(
            printed,
            r'300 bytes in 3 blocks in region "solve"\n'
            rf" +called from refine_mesh at {self.make_site_pattern('refine')}\n +called from main",
        )
        for name in ("run.jsonl", "dump.jsonl"):
            rows = {row["label"]: row for row in self.load_report(name)["live"]}
            self.assertEqual(sum_callers_through(rows["mesh"], "refine_mesh"), (400, 4, True))
            self.assertEqual(rows["other"]["callers"], [])
            self.assertEqual(
                [(each["region"], each["count"]) for each in rows["other"]["regions"]], [("solve", 3), ("output", 1)]
            )
        self.assertIn("had no effect", self.run_linked(STOWAGE_STACKS="absent"))

    def test_debug_mode_reports_caller_of_retain_wrapper(self):
        self.assertRegex(
            self.run_linked(STOWAGE_STACKS="mesh*", STOWAGE_DEBUG="on"),
            rf"1 retain at \S+\n +called from leak_reference at {self.make_site_pattern('forgets')}",
        )

    def test_calls_without_macros_are_symbolized(self):
        printed = self.run_linked(STOWAGE_RECORD="run.jsonl")
        self.assertRegex(printed, rf"\"{self.make_site_pattern('bare')}\" \(host\), allocated there")
        for name in ("run.jsonl", "dump.jsonl"):
            printed += json.dumps(self.load_report(name))
        self.assertNotIn("+0x", printed)

    def test_misuse_on_small_stack_is_symbolized(self):
        self.assertRegex(self.run_linked("misuse"), rf"release called at {self.make_site_pattern('twice')}")

    def test_suppression_matches_offset_and_source_line(self):
        self.assertIn("7 bytes", self.run_linked())
        for pattern in ("linked+0x*", find_marked_site("linked.c", "bare")):
            self.assertNotIn("7 bytes", self.run_linked(STOWAGE_SUPPRESS=pattern))


run_tests()

"""Tests the page of `stowage html` in a browser, with real pointer and keyboard input."""

import json
import re
import signal
import unittest
from itertools import groupby
from pathlib import Path

from browser import CHROMIUM, Browser
from harness import MIB, SPECIAL_LABELS, PROGRAM, RANK, CommandTestCase, main
from synthetic import make_constant, make_linear, make_stack_lines, write_lines, write_recording


def make_peak_line(size, step, *holders):
    return {"type": "peak", "space": "host", "bytes": size, "step": step, "ms": 50 * step, "holders": holders}


def make_space_line(space, peak_bytes, **extra_keys):
    return {"type": "space", "space": space, "bytes": 0, "count": 0, "peak_bytes": peak_bytes, **extra_keys}


def make_refusal_line(space, step, **extra_keys):
    return {"type": "refusal", "label": "fine", "space": space, "size": MIB, "step": step, **extra_keys}


def append_search(path, *results):
    """Inserts a search with the `orphans` and `held` lines in `results` before the last line of the recording."""
    *lines, end = map(json.loads, Path(path).read_text().splitlines())
    write_lines(path, [*lines, {"type": "search", "step": end["step"]}, *results, end])


def add_stacks(path, stacks):
    """Gives series `id` of the recording the functions in `stacks[id]`, and a site in the first of them."""
    header, *lines = map(json.loads, Path(path).read_text().splitlines())
    for line in lines:
        if line["type"] == "series" and line["id"] in stacks:
            line.update(stack=line["id"], site=f"{stacks[line['id']][0]}.c:7")
    write_lines(path, [header, *(line for id in stacks for line in make_stack_lines(id, *stacks[id])), *lines])


def make_template_label(precision, order):
    return (
        "Kokkos::Impl::SharedAllocationRecord<Kokkos::HostSpace,Kokkos::Impl::ViewValueFunctor<"
        f"{precision},Kokkos::Device<Kokkos::OpenMP,Kokkos::HostSpace>,Element<Order{order}>,"
        "Kokkos::LayoutRight,Kokkos::MemoryTraits<Kokkos::Unmanaged>>>::allocate_tracked_storage"
    )


TEMPLATE_LABELS = [make_template_label(precision, order) for precision in ("float", "double") for order in range(5)]


@unittest.skipUnless(CHROMIUM, "needs Chromium")
class Page(CommandTestCase):
    @classmethod
    def setUpClass(cls):
        cls.page = Browser()
        cls.addClassCleanup(cls.page.close)

    def open_page(self, *paths, **options):
        self.run_stowage("html", *(paths or ["run.jsonl"]), "-o", "page.html")
        self.assert_no_errors_or_requests()
        self.page.open_file("page.html", **options)
        self.addCleanup(self.assert_no_errors_or_requests)

    def assert_no_errors_or_requests(self):
        self.page.evaluate("0")
        exceptions, requests = (
            self.page.get_events("Runtime.exceptionThrown"),
            self.page.get_events("Network.requestWillBeSent"),
        )
        self.page.events = []
        self.assertEqual(exceptions, [])
        self.assertLessEqual(len(requests), 1)

    def get_text(self, selector):
        return " ".join(self.page.get_texts(selector))

    def read_tooltip(self, chart, *keys):
        self.page.press_keys(chart, *keys)
        return self.get_text(f"{chart} .tooltip")

    def select_option(self, control, text):
        self.page.map_elements(control, f"(node.value = {json.dumps(text)}, node.dispatchEvent(new Event('change')))")

    def test_chart_marks_allocation_failure_and_limit(self):
        write_recording(
            {"mesh": make_constant(60 << 10)},
            lines=[
                {"type": "space", "space": "host", "bytes": 0, "count": 0, "peak_bytes": 60 << 10, "limit": 100 << 10},
                {
                    "type": "refusal",
                    "label": "fine",
                    "space": "host",
                    "size": 130 << 10,
                    "site": "a.c:9",
                    "step": 200,
                    "limited": "host",
                },
            ],
        )
        self.open_page()
        self.assertEqual(self.get_text("#verdict-run b"), "Ran out of memory")
        self.assertEqual(
            self.page.get_texts("#labels .caption"), ["limit of host: 100.0 KiB", "130.0 KiB refused for fine"]
        )
        self.assertEqual(len(self.page.get_texts("#labels .limit")), 1)

    def test_stacked_chart_shows_exact_values_of_one_sample(self):
        write_recording(
            {
                "mesh": lambda step: (10 * MIB + step % 7, 1),
                "odd": lambda step: (20 * MIB * (step % 2), step % 2),
                "even": lambda step: (20 * MIB * (1 - step % 2), 1 - step % 2),
            },
            steps=5000,
        )
        self.open_page()
        self.assertNotIn("50 MiB", self.page.get_texts("#labels text"))
        self.assertEqual(
            self.read_tooltip("#labels", "End", "ArrowLeft"),
            "step 4,998 ■mesh 10.0 MiB 10,485,760 B ■even 20.0 MiB 20,971,520 B total 30.0 MiB 31,457,280 B",
        )
        self.page.send_mouse_event("Moved", "#labels")
        step = int(self.get_text("#labels .tooltip b")[5:].replace(",", ""))
        self.assertAlmostEqual(step, 2400, delta=200)
        self.assertIn(f"total 30.0 MiB {30 * MIB + step % 7:,} B", self.get_text("#labels .tooltip"))
        self.page.click_element("#labels-2")
        self.assertEqual(len(self.page.get_texts("#labels .band")), 2)

    def test_downsampling_preserves_alternating_buffers(self):
        write_recording(
            {
                "odd": lambda step: (MIB * (step % 2), step % 2),
                "even": lambda step: (MIB * (1 - step % 2), 1 - step % 2),
            },
            steps=2000,
        )
        self.open_page()
        vertices = self.page.map_elements("#labels .band", "[...node.points].map(point => point.y)")[0]
        self.assertLess(max(len(list(same)) for _, same in groupby(vertices[: len(vertices) // 2])), 10)
        self.assertNotIn("have a sample", self.get_text("#timeline"))

    def test_timeline_notes_unsampled_steps(self):
        write_recording({"mesh": make_constant(MIB)})
        lines = Path("run.jsonl").read_text().splitlines(keepends=True)
        Path("run.jsonl").write_text("".join(lines[:50] + lines[150:]))
        self.open_page()
        self.assertIn("As steps ended. Only 100 have a sample.", self.get_text("#timeline"))

    def test_late_rise_and_outdated_search_show_warnings(self):
        write_recording(
            {"mesh": make_constant(MIB)},
            resident=lambda step: (100 if step < 160 else 160) * MIB,
            ended=False,
            lines=[{"type": "search", "step": 99}],
        )
        self.open_page()
        self.assertEqual(self.get_text("#verdict-growth .warning"), "No steady growth")
        self.assertIn("resident memory rose by 60.0 MiB", self.get_text("#verdict-growth"))
        self.assertIn("searched in step 99: no orphans then, but", self.get_text("#warnings"))
        self.assertNotIn("reachable", self.get_text("body"))

    def test_chart_zooms_by_input_drag_and_keys(self):
        write_recording({"halo": make_linear(32)}, steps=1000)
        self.open_page()
        self.page.type_text("#from", "300")
        self.page.type_text("#to", "310")
        for chart in "#labels", "#resident-chart":
            self.assertEqual([self.read_tooltip(chart, key)[:8] for key in ("Home", "End")], ["step 300", "step 310"])
        self.page.press_keys("#labels", "0", "Home", "+")
        self.assertIn("step 500 ■halo 15.7 KiB 16,032 B", self.read_tooltip("#labels", "End"))
        self.page.send_mouse_event("Pressed", "#labels", 0.5)
        self.page.send_mouse_event("Released", "#labels", 0.75)
        start, end = self.page.map_elements("#from, #to", "Number(node.value)")
        self.assertTrue(200 < start < 260 and 350 < end < 400, (start, end))
        self.page.click_element("#reset-range")
        self.assertIn("step 999", self.read_tooltip("#labels", "End"))

    def test_hung_rank_shows_growth_by_time(self):
        for rank in range(4):
            write_recording(
                {"mesh": make_constant(MIB), "retry": make_constant(0)}, f"{rank}.jsonl", rank=rank, ended=rank != 2
            )
        with open("2.jsonl", "a") as file:
            for i in range(1, 301):
                print(
                    json.dumps(
                        {
                            "type": "sample",
                            "at": "time",
                            "step": 200,
                            "ms": 10000 + 1000 * i,
                            "resident_bytes": 100 * MIB,
                            "live": [[1, 15 * MIB * i // 300, i]],
                        }
                    ),
                    file=file,
                )
        self.open_page(".")
        self.assertIn("■retry 15.0 MiB", self.read_tooltip("#labels", "End"))
        self.assertIn("■retry 15.0 MiB", self.read_tooltip("#growing-0", "End"))
        self.assertIn("■rank 2 16.0 MiB", self.read_tooltip("#ranks-chart", "End"))
        self.assertIn("did not finish, or is still going: rank 2", self.get_text("#warnings"))

    def test_each_growing_series_has_separate_curve(self):
        write_recording({"halo": make_constant(50 * MIB), "halo#2": make_linear(4000), "halo#3": make_linear(32)})
        self.open_page()
        self.assertEqual([self.read_tooltip(f"#growing-{i}", "End").split()[-2] for i in (0, 1)], ["800,000", "6,400"])

    def test_growth_chart_subtracts_large_base(self):
        write_recording({"table": lambda step: (50 * MIB + 4000 * step, 1 + step)})
        self.open_page()
        self.assertRegex(self.read_tooltip("#growing-0", "End"), r"■table above 50.0 MiB 77\d.\d KiB")

    def test_untracked_growth_has_verdict_curve_and_forecast(self):
        write_recording(
            {"mesh": make_constant(MIB)},
            resident=lambda step: 10 * MIB + (394 << 10) * step,
            lines=[{"type": "node", "limit": 200 * MIB}],
        )
        self.open_page()
        self.assertEqual(self.get_text("#verdict-growth .error"), "Growing")
        self.assertIn("Fastest 394.0 KiB per step: untracked memory", self.get_text("#verdict-growth"))
        self.assertIn("■untracked memory 85.6 MiB", self.read_tooltip("#growing-0", "End"))
        step = self.load_report()["forecast"][0]["step"]
        self.assertIn(f"node07 is full at step {step}", self.get_text("#warnings"))
        self.assertEqual(
            self.page.get_texts("#resident .caption"), ["limit: 200.0 MiB", f"forecast: full at about step {step}"]
        )
        self.assertEqual(
            self.page.map_elements("#resident .forecast", "node.getAttribute('y2')"),
            self.page.map_elements("#resident .limit", "node.getAttribute('y2')"),
        )

    def test_runtime_block_is_not_listed_as_leak(self):
        write_recording(
            {},
            lines=[
                {
                    "type": "series",
                    "id": 0,
                    "space": "host",
                    "label": "malloc",
                    "site": "libc.so.6+0x1",
                    "origin": "runtime",
                    "library": "libc.so.6",
                },
                {"type": "sample", "at": "time", "step": 0, "ms": 0, "live": [[0, 1024, 1]]},
            ],
        )
        self.open_page()
        self.assertEqual((self.get_text("#verdict-leaks .success"), self.get_text("#live, #orphans")), ("No leaks", ""))
        self.assertIn("libc.so.6", self.get_text("#runtimes"))

    def test_fastest_rate_is_per_rank_and_selectors_filter_page(self):
        for rank in 0, 1:
            write_recording(
                {"halo": make_linear(32), "cuda:0 field": make_constant((rank + 1) * MIB)}, f"{rank}.jsonl", rank=rank
            )
        self.open_page(".")
        self.assertIn("Fastest 32 B per step", self.get_text("#verdict-growth"))
        self.assertIn(f"total 3.0 MiB {3 * MIB + 64:,} B", self.read_tooltip("#labels", "Home"))
        self.select_option("#process", "rank 1")
        self.select_option("#space", "cuda:0")
        self.assertEqual(self.read_tooltip("#labels", "Home"), "step 0 ■field 2.0 MiB 2,097,152 B")
        self.assertEqual((self.get_text("#largest td:nth-child(2)"), self.get_text("#live td b")), ("2.0 MiB", "field"))

    def test_chart_marks_peak_between_samples(self):
        write_recording({"mesh": make_constant(MIB)}, lines=[make_peak_line(501 * MIB, 120)])
        self.open_page()
        self.assertEqual(self.page.get_texts("#labels .caption"), ["peak of host: 501.0 MiB"])
        self.assertIn("600 MiB", self.page.get_texts("#labels text"))
        self.assertEqual(len(self.page.get_texts("#labels circle")), 1)

    def test_search_finds_caller_of_freed_blocks(self):
        write_recording(
            {"mesh": make_constant(50 * MIB)},
            lines=[
                *make_stack_lines(1, "xmalloc", "grow", "parse", "read_input", "main"),
                {"type": "series", "id": 9, "space": "host", "label": "xmalloc", "site": "xmalloc.c:7", "stack": 1},
                {"type": "churn", "allocated": [[9, 20 * MIB, 1]]},
            ],
        )
        self.open_page()
        self.page.type_text("#search", " READ_input")
        self.assertEqual(self.get_text("#matches"), "Allocated over the run: 1")
        self.assertEqual(
            (self.get_text("#sites mark"), self.get_text("#sites td:nth-child(2)")),
            ("read_input (read_input.c:7)", "20.0 MiB"),
        )
        self.page.type_text("#search", "absent")
        self.assertEqual(self.get_text("#matches"), "Nothing matches.")

    def test_caller_outline_starts_after_site_frame(self):
        write_recording(
            {},
            lines=[
                *make_stack_lines(1, "get", "pack", "a", "b", "c", "d", "main"),
                {"type": "series", "id": 0, "space": "host", "label": "halo", "site": "src/pack.c:7", "stack": 1},
                {"type": "sample", "at": "time", "step": 0, "ms": 0, "live": [[0, 1000, 1]]},
            ],
        )
        self.open_page()
        outline = "from a (a.c:7) < b (b.c:7) < c (c.c:7)"
        self.assertEqual(self.get_text("#live summary"), f"1000 B {outline}")
        self.assertIn(outline + "\n", self.run_stowage("report", "run.jsonl").stdout)

    def test_flame_graphs_show_peak_and_end(self):
        series = [
            {"type": "series", "id": id, "space": "host", "label": "xmalloc", "site": "xmalloc.c:7", "stack": id}
            for id in (1, 2)
        ]
        write_recording(
            {},
            lines=[
                *make_stack_lines(1, "xmalloc", "refine", "main"),
                *make_stack_lines(2, "xmalloc", "pack", "main"),
                *series,
                {"type": "sample", "at": "time", "step": 0, "ms": 0, "live": [[2, 1000, 1]]},
                make_peak_line(4000, 5, [1, 3000, 1], [2, 1000, 1]),
            ],
        )
        self.open_page()
        self.assertEqual(self.get_text("#end-flame button"), "all host main pack xmalloc")
        self.assertEqual(self.get_text("#peak-flame button"), "all host main refine xmalloc pack xmalloc")
        widths = self.page.map_elements("#peak-flame button", "node.offsetWidth")
        self.assertAlmostEqual(widths[3] / widths[0], 0.75, delta=0.01)
        self.page.press_keys("#peak-flame-selected", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "Enter")
        self.assertEqual(self.get_text("#peak-flame .detail"), "pack at pack.c:7: 1000 B, 25.0%")
        self.assertEqual(self.get_text("#peak-flame button"), "all host main pack xmalloc")

    def test_orphans_are_listed_separately_from_reachable_blocks(self):
        def make_allocation_line(label, id, **extra_keys):
            return {
                "type": "allocation",
                "label": label,
                "space": "host",
                "size": 100 * id,
                "site": "a.c:1",
                "stack": id,
                **extra_keys,
            }

        lines = [
            {"type": "stowage", "version": 1, "kind": "dump"},
            *make_stack_lines(1, "get", "lose"),
            *make_stack_lines(2, "get", "keep"),
            make_allocation_line("cell", 1, orphan=True),
            make_allocation_line("cell", 2),
            {"type": "search", "step": 0, "unsearched_bytes": 0},
            {"type": "series", "id": 0, "label": "cell", "space": "host", "site": "a.c:1", "stack": 2},
            {"type": "series", "id": 1, "label": "mesh", "space": "host", "site": "a.c:2"},
            {"type": "held", "id": 0, "bytes": 200, "root": "state", "through": [1]},
            {"type": "end"},
        ]
        Path("dump").write_text("".join(json.dumps(line) + "\n" for line in lines))
        self.open_page("dump")
        self.assertEqual((self.get_text("#verdict-run b"), self.get_text("svg")), ("Dump", ""))
        self.assertIn("300 B in 2 blocks 100 B of it orphaned", self.get_text("#verdict-leaks"))
        self.assertRegex(self.get_text("#orphans tbody"), r"^cell \(host\) a.c:1 100 B from get .* < lose .* 100 B 1$")
        self.assertRegex(self.get_text("#live tbody"), r'held by state > "mesh" 200 B from get .* < keep .* 200 B 1$')
        self.assertEqual(self.get_text("#end-flame .orphaned"), "lose get cell")

    def test_restarted_rank_has_one_curve_without_repeated_steps(self):
        self.record_scenario("solve", 500, 0, path="a.jsonl")
        self.record_scenario("resume", 400, 300, 0, path="b.jsonl")
        self.record_scenario("solve", 700, 0, path="c.jsonl", **{RANK: "1"})
        self.open_page(".")
        self.assertIn("1 restart", self.get_text("#heading"))
        for choice, ranks in ("All ranks", 2), ("rank 0", 1):
            self.select_option("#process", choice)
            self.page.type_text("#from", "399")
            self.assertRegex(self.read_tooltip("#labels", "Home"), f"step 399 .*■halo \\S+ KiB {400 * 32 * ranks:,} B")
            self.assertRegex(
                self.read_tooltip("#labels", "ArrowRight"),
                f"step 400 .*■halo \\S+ \\S+ {32 + 401 * 32 * (ranks - 1):,} B",
            )

    def test_page_verdicts_match_text_report(self):
        self.record_scenario("over-limit", path="killed", status=-signal.SIGKILL)
        self.record_scenario("solve", 300, 0, path="part", **{RANK: "1", "OMPI_COMM_WORLD_SIZE": "4"})
        self.record_scenario("solve", 2, 9, path="short")
        for path in "killed", "part", "short":
            self.open_page(path)
            report = self.run_stowage("report", path).stdout
            verdicts = self.page.get_texts("#verdict-growth b, #verdict-leaks b, #warnings .warning")
            self.assertGreaterEqual(len(verdicts), 2 + (path != "short"))
            for verdict in verdicts:
                self.assertIn(verdict, report)

    def test_labels_are_escaped_and_tables_sort(self):
        self.record_scenario("labels", "dump", *SPECIAL_LABELS)
        self.open_page()
        labels = self.page.map_elements("#orphans td b, #live td b", "node.textContent")
        self.assertLessEqual(
            {SPECIAL_LABELS[-1].decode(), "\\u001b[2Jescape", "turn\\u202e\\u0085\\u2028"}, set(labels)
        )
        self.assertEqual(self.page.get_texts("img"), [])
        self.assertRegex(
            self.page.evaluate("document.title"), rf"^{Path(PROGRAM).name} labels .* · \d{{4}}-\d\d-\d\d [\d:]{{8}} UTC"
        )
        self.page.click_element("#sites-sort-0")
        self.page.click_element("#sites-sort-0")
        self.assertEqual(self.page.get_texts("#sites td b")[0][:4], "turn")

    def test_narrow_window_is_readable_and_print_lists_every_rank(self):
        for rank in range(200):
            write_recording({"halo": make_linear(32 + rank)}, f"{rank}.jsonl", rank=rank, steps=40)
        self.open_page(".", width=600)
        self.assertLessEqual(self.page.evaluate("document.documentElement.scrollWidth"), 600)
        self.assertGreater(min(self.page.map_elements("svg text", "node.getBoundingClientRect().height")), 11)
        self.assertEqual(set(self.page.map_elements("td code", "node.getClientRects().length")), {1})
        self.assertIn("■most (rank 199)", self.read_tooltip("#ranks-chart", "End"))
        self.assertEqual(len(self.page.get_texts("#ranks tbody tr")), 10)
        self.assertEqual(self.page.evaluate_when_printing("document.querySelectorAll('#ranks tbody tr').length"), 200)

    def test_phone_width_shows_short_tooltip_and_complete_numbers(self):
        series = {f"LAMMPS_NS::NeighborList{i}::grow_pages": make_constant((i + 1000) * MIB) for i in range(12)}
        for rank in 0, 1:
            write_recording(series, f"{rank}.jsonl", rank=rank, lines=[make_refusal_line("host", 199)])
        self.open_page(".", width=375)
        for key in "Home", "End":
            self.assertIn("LAMMPS_NS::NeighborList11::grow_pages 1011.0 MiB", self.read_tooltip("#labels", key))
            (box,) = self.page.map_elements("#labels .tooltip", "node.getBoundingClientRect().toJSON()")
            self.assertLess(box["height"], 450)
            self.assertTrue(0 <= box["left"] and box["right"] <= 375, box)
        self.assertEqual(set(self.page.map_elements(".rows", "node.scrollWidth - node.clientWidth")), {0})
        self.assertLessEqual(self.page.evaluate("document.documentElement.scrollWidth"), 375)

    def test_typed_range_keeps_other_box_empty(self):
        write_recording({"halo": make_linear(32)}, steps=500)
        self.open_page()
        self.page.press_keys("#from", *"200")
        self.page.click_element("#to")
        self.page.press_keys(None, *"300", "Enter")
        self.assertEqual(self.page.map_elements("#from, #to", "node.value"), ["200", "300"])
        self.assertEqual([self.read_tooltip("#labels", key)[:8] for key in ("Home", "End")], ["step 200", "step 300"])

    def test_range_is_clamped_and_reversed_range_is_reported(self):
        write_recording({"halo": make_linear(32)}, steps=500)
        self.open_page()
        self.page.type_text("#from", "200")
        self.page.type_text("#to", "500300")
        self.assertGreater(self.page.map_elements("#labels .band", "node.getBBox().width")[0], 1000)
        self.page.type_text("#to", "100")
        self.assertEqual(self.get_text("#matches"), "The range is not applied: 200 is after 100.")
        self.page.type_text("#to", "200")
        self.assertEqual(self.get_text("#matches"), "")
        self.assertEqual({self.read_tooltip("#labels", key)[:8] for key in ("Home", "End")}, {"step 200"})

    def test_short_spike_of_one_rank_is_drawn_and_listed_first(self):
        for rank in range(200):
            sizes = [36 * MIB if rank == 137 and 201 <= step <= 203 else MIB + rank for step in range(400)]
            write_recording(
                {"mesh": lambda step: (sizes[step], 1)},
                f"{rank}.jsonl",
                rank=rank,
                steps=400,
                lines=[make_space_line("host", max(sizes))],
            )
        self.open_page(".")
        self.assertEqual(self.page.get_texts("#ranks-chart .caption"), ["most (rank 137): 36.0 MiB"])
        self.assertGreater(max(self.page.map_elements("#ranks-chart .curve", "node.getBBox().height")), 100)
        self.assertEqual(self.page.get_texts("#ranks td:first-child")[0], "rank 137")
        self.page.type_text("#from", "201")
        self.assertRegex(self.read_tooltip("#ranks-chart", "Home"), r"^step 201 ■most \(rank 137\) 36.0 MiB")
        self.assertRegex(self.read_tooltip("#ranks-chart", "ArrowRight"), r"^step 204 ■most \(rank 199\) 1.0 MiB")

    def test_resident_sum_keeps_short_spike(self):
        for rank, base in enumerate([500, 10]):
            sizes = [base + 900 * (rank == 1 and step == 1501) for step in range(3000)]
            write_recording({}, f"{rank}.jsonl", rank=rank, steps=3000, resident=lambda step: sizes[step] * MIB)
        self.open_page(".")
        self.page.type_text("#from", "1501")
        self.assertIn("step 1,501 ■resident 1.4 GiB", self.read_tooltip("#resident-chart", "Home"))

    def test_growth_behind_wrapper_shows_path_of_growing_caller(self):
        mesh_path = {"type": "held", "id": 0, "bytes": 50 * MIB, "root": "mesh", "through": []}
        cache_path = {"type": "held", "id": 1, "bytes": 200 * 20000, "root": "cache", "through": []}
        for paths, expected in ([mesh_path, cache_path], "held by cache"), ([mesh_path], ""):
            write_recording({"xmalloc": make_constant(50 * MIB), "xmalloc#2": make_linear(20000)})
            add_stacks("run.jsonl", {0: ["xmalloc", "read_mesh"], 1: ["xmalloc", "insert"]})
            append_search("run.jsonl", *paths)
            self.open_page()
            self.assertIn("from insert", self.get_text("#growing"))
            self.assertEqual(self.get_text("#growing .notes"), expected)
            self.assertEqual(self.get_text("#live .notes"), "at least 50.0 MiB held by mesh")

    def test_growth_without_stacks_omits_ambiguous_path(self):
        for base, block_rate, expected in (0, 1, "held by state"), (50 * MIB, 1, ""), (50 * MIB, 0, "held by state"):
            write_recording({"xmalloc": lambda step: (base + 20000 * step, 1 + block_rate * step)})
            append_search("run.jsonl", {"type": "held", "id": 0, "bytes": base + MIB, "root": "state", "through": []})
            self.open_page()
            self.assertIn("xmalloc", self.get_text("#growing"))
            self.assertEqual(self.get_text("#growing .notes"), expected)

    def test_growth_of_orphans_omits_path_of_last_block(self):
        write_recording({"halo": make_linear(100)})
        append_search(
            "run.jsonl",
            {"type": "orphans", "id": 0, "bytes": 19900, "count": 199},
            {"type": "held", "id": 0, "bytes": 100, "root": "latest", "through": []},
        )
        self.open_page()
        self.assertIn("19.4 KiB orphaned", self.get_text("#growing"))
        self.assertNotIn("held by", self.get_text("#growing"))

    def write_child_space_failure(self):
        write_recording(
            {"halo": make_linear(40000), "host/scratch work": make_constant(MIB)},
            lines=[
                make_space_line("host", 9 * MIB),
                make_space_line("host/scratch", MIB, limit=3 * MIB // 2),
                make_refusal_line("host/scratch", 199, limited="host/scratch"),
            ],
        )
        append_search("run.jsonl", {"type": "orphans", "id": 0, "bytes": 200 * 40000, "count": 200})

    def test_failure_in_child_space_does_not_hide_host_orphans(self):
        self.write_child_space_failure()
        self.open_page()
        self.assertEqual((self.get_text("#orphans td b"), self.get_text("#growing .text b")), ("halo", "halo"))
        self.page.type_text("#search", "halo")
        self.assertIn("Orphaned: 1", self.get_text("#matches"))
        self.select_option("#space", "host/scratch")
        self.assertEqual(self.get_text("#matches"), "Nothing matches in host/scratch.")

    def test_limit_of_child_space_is_not_drawn_across_total(self):
        self.write_child_space_failure()
        self.open_page()
        for space in "All spaces", "host":
            self.select_option("#space", space)
            self.assertNotIn("limit of", self.get_text("#labels text"))
            self.assertIn("limit of host/scratch: 1.5 MiB", self.page.get_texts("#limited-0 .caption"))
            self.assertEqual(self.read_tooltip("#limited-0", "End"), "step 199 ■work 1.0 MiB 1,048,576 B")
        self.select_option("#space", "host/scratch")
        self.assertEqual([len(self.page.get_texts(selector)) for selector in ("#labels .limit", "#limited-0")], [1, 0])

    def test_rank_table_follows_selected_space(self):
        for rank in 0, 1:
            write_recording(
                {"mesh": make_constant((2 - rank) * MIB), "cuda:0 field": make_constant((50 + rank) * MIB)},
                f"{rank}.jsonl",
                rank=rank,
                lines=[make_space_line("host", (4 - rank) * MIB), make_space_line("cuda:0", (70 + rank) * MIB)],
            )
        self.open_page(".")
        for space, expected in (
            ("host", "rank 0 2.0 MiB 4.0 MiB rank 1 1.0 MiB 3.0 MiB"),
            ("cuda:0", "rank 1 51.0 MiB 71.0 MiB rank 0 50.0 MiB 70.0 MiB"),
        ):
            self.select_option("#space", space)
            self.assertEqual(self.get_text("#ranks td:is(:first-child, :nth-child(5), :nth-child(6))"), expected)
        self.assertIn("71.0 MiB on rank 1 resident: 100.0 MiB on rank 0", self.get_text("#verdict-peak"))
        self.select_option("#space", "host")
        self.assertIn("Peak of host 4.0 MiB on rank 0", self.get_text("#verdict-peak"))

    def test_runtime_row_shows_orphans_like_text_report(self):
        name = {"space": "host", "label": "libmpi.so.40", "site": "libmpi.so.40+0x1", "library": "libmpi.so.40"}
        write_recording(
            {},
            lines=[
                {"type": "series", "id": 0, "origin": "runtime", **name},
                {"type": "sample", "at": "time", "step": 0, "ms": 0, "live": [[0, MIB, 90]]},
            ],
        )
        append_search(
            "run.jsonl",
            {"type": "orphans", "id": 0, "bytes": 119 << 10, "count": 30},
            {"type": "held", "id": 0, "bytes": MIB - (119 << 10), "root": "global", "through": []},
        )
        self.open_page()
        self.assertEqual(self.get_text("#runtimes .notes"), "119.0 KiB orphaned")
        self.assertIn("; 119.0 KiB orphaned", self.page.map_elements("#end-flame button", "node.title")[-1])
        self.assertIn("the runtime's own, 119.0 KiB orphaned\n", self.run_stowage("report", "run.jsonl").stdout)

    def test_orphans_of_one_rank_name_that_rank(self):
        for rank in range(4):
            write_recording({"cell": lambda step: (9000 - 1000 * rank, 9)}, f"{rank}.jsonl", rank=rank)
            append_search(f"{rank}.jsonl", *[{"type": "orphans", "id": 0, "bytes": 500, "count": 1}] * (rank == 2))
        self.open_page(".")
        self.assertIn("500 B of it orphaned on rank 2", self.get_text("#verdict-leaks"))
        self.assertIn("500 B in 1 block on rank 2.", self.get_text("#orphans header"))
        self.assertEqual(self.get_text("#orphans td:last-child"), "500 B rank 2")
        self.assertEqual(self.get_text("#live td:last-child"), "8.8 KiB rank 0")

    def write_many_callers_and_rows(self):
        callers = {f"xmalloc#{i}": make_constant(9000 - i) for i in range(6)}
        write_recording({**callers, **{f"field{i}": make_constant(100 - i) for i in range(15)}})
        stacks = [["xmalloc", f"caller{i}"] for i in range(6)] + [[f"create{i}", "main"] for i in range(15)]
        add_stacks("run.jsonl", dict(enumerate(stacks)))

    def test_open_stack_survives_sorting_and_printing(self):
        self.write_many_callers_and_rows()
        self.open_page()
        self.page.click_element("#live .callers > button")
        self.page.click_element("#live details:nth-child(5) summary")
        self.page.click_element("#live-sort-1")
        expected = "xmalloc xmalloc.c:7\ncaller4 caller4.c:7"
        list_open_stacks = "[...document.querySelectorAll('details[open] ol')].map(node => node.innerText)"
        self.assertEqual(self.page.evaluate(list_open_stacks), [expected])
        self.assertEqual(self.page.evaluate_when_printing(list_open_stacks), [expected])
        self.page.click_element("#live details[open] summary")
        self.page.click_element("#live-sort-2")
        self.assertEqual(self.page.evaluate(list_open_stacks), [])

    def test_printed_page_states_filters(self):
        for rank in 0, 1:
            write_recording({"halo": make_linear(32), "cuda:0 field": make_constant(MIB)}, f"{rank}.jsonl", rank=rank)
        self.open_page(".")
        self.select_option("#process", "rank 1")
        self.select_option("#space", "host")
        self.page.type_text("#from", "20")
        self.page.type_text("#search", "<b>halo")
        self.assertIn(
            'Filtered by: search "<b>halo"; charts of rank 1; space host; steps 20 to last.',
            self.page.evaluate_when_printing("document.querySelector('nav').innerText"),
        )

    def test_keyboard_focus_continues_at_added_rows_and_callers(self):
        self.write_many_callers_and_rows()
        self.open_page()
        self.page.press_keys("#live-more", "Enter", "Tab")
        self.assertIn("from main", self.get_text("#live tbody tr:nth-child(11) :focus"))
        self.page.press_keys("#live .callers > button", "Enter")
        self.assertIn("from caller3", self.get_text("#live :focus"))

    def test_earliest_failure_selects_rank(self):
        for rank in range(4):
            step = 150 if rank == 3 else 190 + rank
            refusal = make_refusal_line("host", step, ms=50 * step)
            write_recording({"mesh": make_constant(MIB)}, f"{rank}.jsonl", rank=rank, lines=[refusal])
        self.open_page(".")
        self.assertIn("refused for fine on rank 3, the first of 4", self.get_text("#verdict-run"))
        self.assertEqual(self.get_text("#timeline h2"), "Memory on rank 3")
        self.select_option("#process", "All ranks")
        for selector in "#labels .caption", "#refused tbody tr", "#ranks tbody tr":
            self.assertIn("rank 3", self.page.get_texts(selector)[0])

    def test_termination_is_shown_for_job_and_each_rank(self):
        for rank, signal_number, steps in (0, 15, 190), (1, 9, 100):
            termination = {"type": "termination", "signal": signal_number}
            write_recording({}, f"{rank}.jsonl", rank=rank, ended=False, steps=steps, lines=[termination], time=1000)
        self.open_page(".")
        self.assertIn("Terminated by signal 9", self.get_text("#verdict-run"))
        self.assertIn("The last sample is from 1970-01-01", self.get_text("#warnings"))
        self.assertEqual(self.get_text("#ranks td:is(:first-child, :nth-child(3))"), "rank 1 signal 9 rank 0 signal 15")

    def test_devices_show_driver_usage_and_untracked_growth(self):
        for rank in 0, 1:
            write_recording({"cuda:0 field": make_constant(MIB)}, f"{rank}.jsonl", rank=rank)
            device = {"type": "device", "space": "cuda:0", "capacity_bytes": 1024 * MIB, "tracked_bytes": MIB}
            lines = []
            for line in self.read_lines(f"{rank}.jsonl"):
                lines.append(line)
                if line.get("at") == "step":
                    lines.append({**device, "used_scope": "process", "used_bytes": (101 + rank * line["step"]) * MIB})
            write_lines(f"{rank}.jsonl", lines)
        self.open_page(".")
        self.assertEqual(
            self.page.get_texts("#devices tbody tr"),
            [f"cuda:0 rank {rank} {used}.0 MiB 1.0 MiB 1.0 GiB this process" for rank, used in enumerate([101, 300])],
        )
        self.assertRegex(self.get_text("#growing"), r"1.0 MiB per step .* on rank 1 .* untracked memory \(cuda:0\)")

    def test_long_labels_remain_distinct(self):
        write_recording({label: make_linear(1000 + i) for i, label in enumerate(TEMPLATE_LABELS)})
        self.open_page()
        self.page.press_keys("#labels", "End")
        for selector in "#timeline .legend button", "#labels .tooltip td:has(.swatch)":
            names = self.page.get_texts(selector)
            self.assertLess(max(map(len, names)), 70)
            self.assertCountEqual(
                [re.findall(r"float|double|Order\d", name) for name in names],
                [re.findall(r"float|double|Order\d", label) for label in TEMPLATE_LABELS],
            )
        self.assertRegex(self.get_text("#verdict-growth"), "double.*Order4")


main()

"""Tests how the command reads valid, unusual and invalid files."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from harness import STOWAGE, CommandTestCase, select_fields, main
from synthetic import write_lines

FIXTURES = Path(__file__).resolve().parent / "fixtures"
RECORDING, DUMP, RESOLVED = (str(FIXTURES / f"version-1-{kind}.jsonl") for kind in ("recording", "dump", "resolved"))
READING_COMMANDS = [["report"], ["top"], ["diff", DUMP], ["html", "-o", "page.html"], ["export", "--format", "massif"]]


class VersionOne(CommandTestCase):
    """Every release must read these fixtures. Add new fixtures instead of changing these."""

    def test_report_reads_version_1_recording(self):
        report = self.load_report(RECORDING)
        self.assertEqual(select_fields([report], "complete", "ranks", "steps"), [(True, 1, 60)])
        self.assertEqual(
            select_fields(report["live"], "label", "space", "site", "count", "bytes"),
            [("halo", "host", "solver.c:41", 40, 1280)],
        )
        self.assertEqual(select_fields(report["growing"], "label", "since_step", "bytes_per_step"), [("halo", 20, 32)])
        self.assertEqual(select_fields(report["peak"], "space", "bytes", "step"), [("host", 20972352, 30)])

    def test_report_reads_version_1_dump(self):
        report = self.load_report(DUMP)
        self.assertEqual(
            select_fields(report["live"], "label", "space", "bytes"),
            [("cells", "host/mesh", 4096), ("halo", "host", 96)],
        )
        self.assertEqual(select_fields(report["kept"], "label"), [("table",)])
        self.assertIn('solver.c:41, step 1, in region "solve/exchange"', self.run_stowage("report", DUMP).stdout)

    def test_report_sums_series_by_name_and_runtime_blocks_by_library(self):
        report = self.load_report(RESOLVED)
        self.assertEqual(
            select_fields(report["live"], "label", "origin", "count", "bytes"),
            [("libmpi.so.40", "runtime", 11, 1024), ("assemble", "program", 3, 150)],
        )
        self.assertEqual(
            select_fields(report["peak"][0]["holders"], "label", "bytes"), [("libmpi.so.40", 1024), ("assemble", 1000)]
        )
        self.assertEqual(select_fields(report["refused"], "bytes", "rank"), [(4096, 3)])


class Reading(CommandTestCase):
    def test_gates_ignore_runtime_leaks_and_growth(self):
        for flag in "--fail-on-leak", "--fail-on-growth":
            self.run_stowage("report", flag, RECORDING, status=1)
        Path("run.jsonl").write_text(
            Path(RECORDING)
            .read_text()
            .replace('"label":"halo"', '"label":"halo","origin":"runtime","library":"libc.so.6"')
        )
        self.assertIn("libc.so.6", self.run_stowage("report", "--fail-on-leak", "--fail-on-growth", "run.jsonl").stdout)

    def test_unsampled_steps_do_not_distort_rate_or_create_trend(self):
        header = Path(RECORDING).read_text().splitlines()[0]
        lines = [
            {"type": "series", "id": id, "space": "host", "label": label, "site": label}
            for id, label in enumerate(["leak", "jump"])
        ]
        lines += [
            {
                "type": "sample",
                "at": "step",
                "step": step,
                "ms": step,
                "live": [[0, 32 * step, step], [1, step % 2 + 1000 * (step == 999), 1]],
            }
            for step in [*range(700), 710, 750, 800, 999]
        ]
        Path("run.jsonl").write_text("\n".join([header, *map(json.dumps, lines)]))
        self.assertEqual(select_fields(self.load_report()["growing"], "label", "bytes_per_step"), [("leak", 32)])

    def test_reader_ignores_line_endings_blanks_and_unknown_keys(self):
        for path in RECORDING, DUMP, RESOLVED:
            text = Path(path).read_bytes()
            for variant in [
                text.replace(b"\n", b"\r\n"),
                b"\n \n" + text.replace(b"\n", b"\n\t\r\n\n"),
                text.rstrip(),
                b"\xef\xbb\xbf" + text,
                text + bytes(100),
                re.sub(rb"(?<=:)(\d+)(?=[,}])", rb"\1.0", text),
                text.replace(b"}\n", b',"new":[{}]}\n{"type":"new"}\n'),
                text.replace(b"}\n", b',"new":["\\u0000",18446744073709551615]}\n'),
            ]:
                Path("run.jsonl").write_bytes(variant)
                self.assertEqual(self.load_report(), self.load_report(path))

    def test_truncated_file_is_reported_as_unfinished(self):
        text = Path(RECORDING).read_bytes()
        for length in [*range(text.index(b"\n"), len(text), 397), len(text) - 2]:
            Path("run.jsonl").write_bytes(text[:length])
            self.assertIn("did not finish", self.run_stowage("report", "run.jsonl").stdout)
        self.assertFalse(self.load_report()["complete"])

    def test_invalid_file_error_has_path_line_and_reason(self):
        header, *rest = Path(RECORDING).read_text().splitlines(keepends=True)
        sample = '{"type":"sample","at":"step","step":0,"ms":0,"live":%s}'
        damaged_lines = {
            '{"type":"sam': "damaged line",
            "[1]": "damaged line",
            "[" * 5000: "damaged line.*depth",
            header.strip(): "a second file",
            "x" * (9 << 20): "the line is too long",
            '{"type":"allocation","space":"host","size":-1}': '.*"size" must be',
            '{"type":"allocation","space":"a\\u0000b","size":1}': '.*"space" must be',
            sample % "[[99,1,1]]": ".*earlier lines define",
            sample % "[[0]]": '.*"live" must be',
        }
        cases = [(header + line + "\n" + "".join(rest), f":2: {cause}") for line, cause in damaged_lines.items()]
        cases += [
            ("", ": not a Stowage.*empty"),
            ("a,b\n1,2\n", ":1: not a Stowage"),
            (header + '{"type":"end",}\n', ":2: damaged line"),
            ('\n{"a":1}\n', ":2: not a Stowage"),
            (header.replace('"version":1', '"version":2'), ":1: format version 2 is newer"),
        ]
        for number, (text, message) in enumerate(cases):
            Path("bad.jsonl").write_text(text)
            for command in READING_COMMANDS if number == 0 else READING_COMMANDS[:1]:
                result = self.run_stowage(*command, "bad.jsonl", status=2)
                self.assertRegex(result.stderr, f"^stowage: bad.jsonl{message}")
                self.assertEqual((result.stdout, self.list_files()), ("", ["bad.jsonl"]))
        for path, cause in ("missing", "No such file"), ("bad.jsonl/x", "Not a directory"), ("/dev/zero", "too long"):
            self.assertRegex(self.run_stowage("report", DUMP, path, status=2).stderr, f"{path}:.*{cause}")

    def test_report_sums_ranks_with_min_and_max(self):
        for rank, (steps, onset) in enumerate([(100, 50), (120, 20), (100, 100)]):
            self.record_scenario("solve", steps, onset, path="%r.jsonl", PMI_RANK=str(rank))
        for order in self.list_files(), self.list_files()[::-1]:
            report = self.load_report(*order)
            self.assertEqual(select_fields([report], "ranks", "steps"), [(3, 120)])
            self.assertEqual(
                select_fields(report["live"], "bytes", "least", "most"),
                [(4800, {"bytes": 0, "rank": 2}, {"bytes": 3200, "rank": 1})],
            )
            self.assertEqual(select_fields(report["growing"], "since_step", "bytes_per_step", "ranks"), [(20, 64, 2)])
        self.assertIn("added up", self.run_stowage("report", DUMP, DUMP).stderr)

    def test_report_of_single_file_shows_rank(self):
        self.assertIn("\nrank 3, ", self.run_stowage("report", RESOLVED).stdout)

    def test_report_warns_of_different_job_names(self):
        for rank, job in enumerate(["new", "new", "old"]):
            self.record_scenario("solve", 20 + rank, 0, path="%r", PMI_RANK=str(rank), PMIX_NAMESPACE=job)
        self.assertEqual(self.run_stowage("report", "0", "1").stderr, "")
        self.assertIn("different jobs", self.run_stowage("report", "0", "1", "2").stderr)

    def test_report_warns_of_unnamed_jobs_only_without_time_overlap(self):
        def write_rank(rank, time, seconds):
            lines = [
                {"type": "stowage", "version": 1, "rank": rank, "time": time, "command": f"part{rank}"},
                {"type": "end", "step": 0, "ms": 1000 * seconds},
            ]
            Path(str(rank)).write_text("\n".join(map(json.dumps, lines)))

        write_rank(0, 100000, 7200)
        for time, seconds, is_warned in (107000, 200, False), (99000, 900, False), (90000, 7200, True):
            write_rank(1, time, seconds)
            self.assertEqual("different jobs" in self.run_stowage("report", "0", "1").stderr, is_warned)

    def test_dump_without_kind_needs_no_end_line(self):
        text = '{"type":"stowage","version":1}\n{"type":"allocation","label":"a","space":"host","size":8}\n'
        for tail, is_truncated in ("", False), ('{"type":"alloc', True):
            Path("run.jsonl").write_text(text + tail)
            self.assertEqual("cut short" in self.run_stowage("report", "run.jsonl").stdout, is_truncated)
            self.assertEqual(select_fields(self.load_report()["live"], "label", "bytes"), [("a", 8)])

    def test_unattributed_peak_bytes_are_shown_as_remainder(self):
        lines = [{"type": "stowage", "version": 1}]
        lines += [{"type": "series", "id": id, "space": "host", "label": f"l{id}"} for id in range(12)]
        lines += [
            {
                "type": "peak",
                "space": "host",
                "bytes": 1000,
                "step": 0,
                "ms": 0,
                "holders": [[id, 10, 1] for id in range(12)],
            }
        ]
        Path("run.jsonl").write_text("\n".join(map(json.dumps, lines)))
        self.assertRegex(self.run_stowage("report", "run.jsonl").stdout, "900 B +under other labels")
        stacks = self.run_stowage("export", "--format", "folded", "--weight", "peak", "run.jsonl").stdout
        self.assertIn("host;(other labels or sites) 880", stacks.splitlines())

    def test_site_frame_overrides_comparison_of_sites(self):
        frames = [("grow", "a/util.c:7"), ("pack", "b/util.c:7"), ("main", "main.c:1")]
        lines = [{"type": "stowage", "version": 1}]
        lines += [
            {
                "type": "frame",
                "id": id,
                "address": f"solver+0x{id}",
                "executable": True,
                "places": [{"function": function, "site": site}],
            }
            for id, (function, site) in enumerate(frames)
        ]
        lines += [{"type": "stack", "id": 0, "frames": [0, 1, 2]}]
        series = {"type": "series", "id": 0, "space": "host", "label": "halo", "site": "b/util.c:7", "stack": 0}
        sample = {"type": "sample", "at": "time", "step": 0, "ms": 0, "live": [[0, 8, 1]]}
        by_base_name = "from pack (util.c:7) < main (main.c:1)\n"
        for keys, expected in [
            ({"site_frame": 1}, "from main (main.c:1)\n"),
            ({}, by_base_name),
            ({"site_frame": 3}, by_base_name),
            ({"site_frame": -1}, by_base_name),
        ]:
            write_lines("run.jsonl", [*lines, {**series, **keys}, sample])
            self.assertIn(expected, self.run_stowage("report", "run.jsonl").stdout)

    def test_recount_corrects_total_of_name_across_regions(self):
        name = {"space": "host", "label": "halo", "site": "a.c:1"}
        write_lines(
            "run.jsonl",
            [
                {"type": "stowage", "version": 1},
                *({"type": "allocation", **name, "size": 100, "region": region} for region in ("pack", "solve")),
                {"type": "series", "id": 0, **name},
                {"type": "recount", "id": 0, "bytes": 900, "count": 3, "listed_bytes": 200, "listed_count": 2},
            ],
        )
        self.assertEqual(select_fields(self.load_report()["live"], "bytes", "count"), [(900, 3)])

    def test_sum_saturates_instead_of_wrapping(self):
        block = json.dumps({"type": "allocation", "space": "host", "size": 1 << 60}) + "\n"
        Path("run.jsonl").write_text('{"type":"stowage","version":1}\n' + 16 * block)
        self.assertEqual(self.load_report()["live"][0]["bytes"], (1 << 63) - 1)

    def measure_report(self, paths):
        """Returns the JSON report of `paths`, and the peak resident size of the command in KiB."""
        if not shutil.which("time"):
            self.skipTest("needs GNU time")
        result = subprocess.run(
            ["time", "-f", "%M", STOWAGE, "report", "--json", *paths], capture_output=True, check=True
        )
        return json.loads(result.stdout), int(result.stderr)

    def test_labels_without_report_row_are_freed_with_their_file(self):
        for rank in range(12):
            write_lines(
                f"{rank}.jsonl",
                [{"type": "stowage", "version": 1, "rank": rank}]
                + [
                    {"type": "series", "id": id, "space": "host", "label": f"{rank} {id} {'x' * 200}"}
                    for id in range(10000)
                ],
            )
        _, base_kib = self.measure_report([f"{rank}.jsonl" for rank in range(4)])
        report, peak_kib = self.measure_report(os.listdir())
        self.assertEqual(report["ranks"], 12)
        self.assertLess(peak_kib - base_kib, 8 * 10000 * 200 / 1024 / 3)

    def test_merging_1000_ranks_uses_bounded_memory(self):
        text = Path(RECORDING).read_text()
        for rank in range(1000):
            Path(f"{rank}.jsonl").write_text(text.replace('"rank":0', f'"rank":{rank}'))
        one, one_kib = self.measure_report(["0.jsonl"])
        merged, merged_kib = self.measure_report(os.listdir())
        self.assertEqual((one["live"][0]["bytes"], merged["live"][0]["bytes"]), (1280, 1280 * 1000))
        self.assertLess(merged_kib - one_kib, len(text) * 1000 / 1024 / 3)


main()

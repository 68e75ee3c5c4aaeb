import gzip
import json
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from harness import MIB, SPECIAL_LABELS, STOWAGE, CommandTestCase, main
from synthetic import make_constant, make_linear, make_stack_lines, write_lines, write_recording


class JobExports(CommandTestCase):
    def setUp(self):
        """Writes two ranks with the same pid. Rank 1 starts 5 s later, and has twice the bytes."""
        super().setUp()
        for rank in 0, 1:
            series = {"halo": make_linear(8 * (rank + 1)), "mesh": make_constant(MIB * (rank + 1))}
            write_recording(series, f"{rank}.jsonl", rank=rank, pid=7, time=1000 + 5 * rank, command="solver")

    def export_job(self, format):
        return self.run_stowage("export", "--format", format, ".").stdout

    def test_perfetto_has_one_process_per_rank_on_common_time_axis(self):
        events = json.loads(self.export_job("perfetto"))["traceEvents"]
        names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
        starts = {names[event["pid"]]: event["ts"] for event in reversed(events) if event["name"] == "step"}
        self.assertEqual(starts, {"rank 0: solver": 50_000, "rank 1: solver": 5_050_000})

    def test_folded_sums_to_live_bytes_of_job(self):
        totals = Counter()
        for line in self.export_job("folded").splitlines():
            totals[line.split(";")[1]] += int(line.split()[-1])
        self.assertEqual(totals, {"halo": 4800, "mesh": 3 * MIB})

    def test_massif_sums_ranks_over_time(self):
        Path("massif").write_text(text := self.export_job("massif"))
        sizes = {int(ms): int(size) for ms, size in re.findall(r"time=(\d+)\nmem_heap_B=(\d+)", text)}
        self.assertEqual({size // MIB for ms, size in sizes.items() if 50 <= ms < 5050}, {1})
        self.assertEqual(sizes[max(sizes)], 3 * MIB + 4800)
        if not shutil.which("ms_print"):
            self.skipTest("needs Valgrind's ms_print")
        self.assertRegex(self.run_process("ms_print", "massif").stdout, r"\(3,145,728B\) 0x0: mesh")


class PprofExport(CommandTestCase):
    def export_profile(self, *paths):
        profile = subprocess.run(
            [STOWAGE, "export", "--format", "pprof", *paths], capture_output=True, check=True
        ).stdout
        self.assertIn(b"inuse_space", gzip.decompress(profile))
        Path("heap.pb.gz").write_bytes(profile)

    def run_pprof(self, *options):
        if not shutil.which("pprof") and not shutil.which("go"):
            self.skipTest("needs pprof or Go")
        command = ["pprof"] if shutil.which("pprof") else ["go", "tool", "pprof"]
        return self.run_process(*command, "-unit=B", *options, "heap.pb.gz").stdout

    def test_pprof_reads_every_sample_type_tag_and_frame(self):
        for rank in 0, 1:
            write_lines(
                f"{rank}.jsonl",
                [
                    {"type": "stowage", "version": 1, "kind": "recording", "rank": rank},
                    *make_stack_lines(0, "pack", "main"),
                    {
                        "type": "series",
                        "id": 0,
                        "space": "cuda:0",
                        "label": "halo",
                        "site": "pack.c:7",
                        "stack": 0,
                        "region": "solve",
                    },
                    {"type": "peak", "space": "cuda:0", "bytes": 500, "step": 0, "ms": 0, "holders": [[0, 500, 5]]},
                    {"type": "sample", "at": "exit", "step": 0, "ms": 1, "live": [[0, 300 + rank, 3]]},
                    {"type": "churn", "allocated": [[0, 700, 7]]},
                    {"type": "search", "step": 0},
                    {"type": "orphans", "id": 0, "bytes": 100, "count": 1},
                ],
            )
        self.export_profile(".")
        totals = dict(
            inuse_space=601, inuse_objects=6, alloc_space=1400, alloc_objects=14, peak_space=1000, orphaned_space=200
        )
        for name, total in totals.items():
            self.assertRegex(
                self.run_pprof("-top", "-lines", f"-sample_index={name}"),
                rf"\n *{total}B? .* pack pack.c:7\n.* main main.c:7\n",
            )
        for tag, total in (
            ("rank=^0$", 300),
            ("rank=^1$", 301),
            ("space=cuda:0", 601),
            ("label=halo", 601),
            ("region=solve", 601),
        ):
            self.assertIn(f"accounting for {total}B", self.run_pprof("-top", f"-tagfocus={tag}"))

    def test_pprof_reads_profile_with_several_gzip_blocks_and_special_labels(self):
        self.record_scenario("labels", "dump", *SPECIAL_LABELS)
        write_recording({f"label{i}": make_constant(10) for i in range(3000)}, "large", steps=1, rank=1)
        self.export_profile("dump", "large")
        self.assertGreater(Path("heap.pb.gz").stat().st_size, 2 * 65535)
        total = sum(row["bytes"] for row in self.load_report("dump", "large")["live"])
        self.assertIn(f"of {total}B total", self.run_pprof("-top"))


main()

"""RSS, memory limits and the forecast. Temporary directories simulate /proc and /sys."""

import signal
from pathlib import Path

from harness import MIB, PROGRAM, RANK, CommandTestCase, select_fields, main

GIB = 1 << 30
JOB, TASK = "/slurm/uid_7/job_42", "/slurm/uid_7/job_42/step_0/task_1"
NODE = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable:   {48 << 20} kB\n"}

# Each cgroup has a limit of 2 GiB and uses 1 GiB, of which 256 MiB is page cache.
VERSION_1 = {
    "proc/self/cgroup": f"5:cpu,cpuacct:/other\n4:memory:{TASK}\n0::/user.slice\n",
    f"sys/fs/cgroup/memory{TASK}/memory.limit_in_bytes": "9223372036854771712\n",
    f"sys/fs/cgroup/memory{JOB}/memory.limit_in_bytes": f"{2 * GIB}\n",
    f"sys/fs/cgroup/memory{JOB}/memory.usage_in_bytes": f"{GIB}\n",
    f"sys/fs/cgroup/memory{JOB}/memory.stat":
        f"inactive_file 1\ntotal_inactive_file {192 * MIB}\ntotal_active_file {64 * MIB}\n"}
VERSION_2 = {
    "proc/self/cgroup": f"0::{TASK}\n",
    f"sys/fs/cgroup{TASK}/memory.max": "max\n",
    f"sys/fs/cgroup{JOB}/memory.max": f"{2 * GIB}\n",
    f"sys/fs/cgroup{JOB}/memory.current": f"{GIB}\n",
    f"sys/fs/cgroup{JOB}/memory.stat": f"anon 5\ninactive_file {192 * MIB}\nactive_file {64 * MIB}\n"}
CONTAINER = {path.replace(JOB, ""): text for path, text in VERSION_2.items() if TASK not in path}


class Limits(CommandTestCase):
    def create_system_root(self, *trees):
        root = Path(f"root{len(self.list_files())}")
        root.mkdir()
        for tree in trees:
            for path, text in tree.items():
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_text(text)
        return {"STOWAGE_SYSTEM_ROOT": str(root)}

    def read_headroom(self, *trees, **settings):
        result = self.run_process(PROGRAM, "headroom", **self.create_system_root(*trees), **settings)
        return [*map(int, result.stdout.split())]

    def test_headroom_is_minimum_of_space_cgroup_and_node(self):
        self.assertEqual(self.read_headroom(), [2**64 - 1, 6 * MIB])
        self.assertEqual(self.read_headroom(NODE), [48 * GIB, 6 * MIB])
        self.assertEqual(self.read_headroom(NODE, STOWAGE_LIMIT="host=5MiB"), [MIB, MIB])
        for cgroup in VERSION_1, VERSION_2, CONTAINER:
            self.assertEqual(self.read_headroom(NODE, cgroup), [GIB + 256 * MIB, 6 * MIB])
        over_limit = {f"sys/fs/cgroup{JOB}/memory.current": f"{3 * GIB}"}
        self.assertEqual(self.read_headroom(NODE, VERSION_2, over_limit), [0, 0])

    def test_headroom_ignores_malformed_cgroup_limit(self):
        for text in "", "max", "-1", "lots\n", "9" * 30, "\n\n", "x" * 10000:
            self.assertEqual(self.read_headroom(NODE, VERSION_2, {f"sys/fs/cgroup{JOB}/memory.max": text})[0], 48 * GIB)
        for text in "", "0:", "::::", "0::" + "/x" * 3000:
            self.assertEqual(self.read_headroom(NODE, VERSION_2, {"proc/self/cgroup": text})[0], 48 * GIB)

    def test_forecast_uses_cgroup_limit_or_node_memory(self):
        for cgroup, kind, limit in [(VERSION_1, "cgroup", 2 * GIB), (VERSION_2, "cgroup", 2 * GIB),
                                    ({}, "memory", 64 * GIB)]:
            self.record_scenario("solve", 200, 0, **self.create_system_root(NODE, cgroup))
            forecast, = self.load_report()["forecast"]
            self.assertEqual(select_fields([forecast], "what", "kind", "limit"), [("node", kind, limit)])
            self.assertEqual(forecast["step"], 200 + (limit - forecast["level_bytes"]) // 32)

    def test_forecast_predicts_step_of_allocation_failure(self):
        self.record_scenario("die", 100, 0, status=-signal.SIGKILL, STOWAGE_LIMIT="host=1500500",
                             **self.create_system_root())
        self.assertEqual(select_fields(self.load_report()["forecast"], "what", "limit", "step"),
                         [("host", 1500500, 1500)])
        for command in "report", "top":
            self.assertIn("at this rate host is full at step 1,500, in ", self.run_stowage(command, "run.jsonl").stdout)
        self.record_scenario("die", 1501, 0, status=-signal.SIGKILL, STOWAGE_LIMIT="host=1500500")
        self.assertEqual(select_fields(self.load_report()["refused"], "step"), [(1500,)])

    def test_report_breaks_down_transient_rss_peak(self):
        for filled, untouched, other in (48, 0, 0), (0, 0, 48), (24, 0, 24), (24, 500, 0):
            self.record_scenario("occupy", filled, untouched, other)
            resident = self.load_report()["resident"]
            parts = [resident[f"{part}_bytes"] for part in ("blocks", "stowage", "other")]
            self.assertEqual(sum(parts), resident["peak_bytes"])
            for part, expected in zip(parts, (filled, 0, other)):
                self.assertAlmostEqual(part / MIB, expected, delta=10)
        self.assertRegex(self.run_stowage("report", "run.jsonl").stdout,
                         r"Peak of resident memory: \d\d.\d MiB; about .* blocks, .* Stowage's own, .* other")

    def test_job_size_and_rank_come_from_same_launcher(self):
        for variables, missing in [({RANK: "1", "OMPI_COMM_WORLD_SIZE": "3"}, [0, 2]),
                                   ({"PMI_RANK": "0", "PMI_SIZE": "2",
                                     "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "9"}, [1]),
                                   ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "3"}, [1, 2]),
                                   ({"SLURM_PROCID": "0", "SLURM_NTASKS": "3"}, []),  # a batch script
                                   ({RANK: "0", "OMPI_COMM_WORLD_SIZE": "many"}, [])]:
            self.record_scenario("solve", 20, 0, path=(path := f"run{len(self.list_files())}"), **variables)
            self.assertEqual(self.load_report(path)["missing_ranks"], missing)


main()

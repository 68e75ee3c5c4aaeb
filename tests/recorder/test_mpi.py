import os

from harness import CommandTestCase, select_fields, main

LOCALLY = ["--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "--mca", "pml", "ob1",
           "--mca", "btl", "self,vader"] + ["--allow-run-as-root"] * (os.geteuid() == 0)


class Job(CommandTestCase):
    def test_report_identifies_leaking_rank_with_shared_path(self):
        self.run_process(os.environ["STOW_TEST_MPIEXEC"], *LOCALLY, "-n", 4, os.environ["STOW_TEST_JOB"],
                     STOWAGE_RECORD="run.jsonl")
        report = self.load_report(*self.list_files())
        self.assertEqual(select_fields([report], "complete", "ranks", "steps"), [(True, 4, 1000)])
        self.assertEqual(select_fields(report["growing"], "label", "since_step", "bytes_per_step", "rank", "ranks"),
                         [("halo", 212, 32, 2, 1)])
        self.assertEqual(select_fields(report["live"], "label", "most"), [("halo", {"bytes": 788 * 32, "rank": 2})])
        self.assertEqual(select_fields(report["peak"], "bytes", "rank"), [(24000 + 788 * 32, 2)])


main()

"""The ownership of memory that Stowage's space modules allocate, on a simulated CUDA driver."""

import os

from harness import RunTestCase, get_built_path, get_program_rows, run_tests


class SpaceModules(RunTestCase):
    def load_live_report(self):
        driver_directory = os.path.dirname(get_built_path("libcuda.so.1"))
        self.run_and_compare(get_built_path("converted"), "cuda:0", LD_LIBRARY_PATH=driver_directory)
        return self.load_report()

    def test_module_allocations_are_not_program_leaks_in_simulation(self):
        sites = [row["site"] for row in get_program_rows(self.load_live_report())]
        self.assertEqual({os.path.basename(site).split(":")[0] for site in sites}, {"converted.c"})

    def test_driver_allocations_under_module_belong_to_driver_in_simulation(self):
        self.assertIn("libcuda.so.1", [row["label"] for row in self.load_live_report()["live"]])


run_tests()

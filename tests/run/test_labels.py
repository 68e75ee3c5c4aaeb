"""stow_label on blocks from malloc, Fortran ALLOCATE and OpenMP map clauses."""

from harness import (
    BUILD,
    INTERNAL_NAME_PATTERN,
    SOURCES,
    RunTestCase,
    find_marked_site,
    find_program,
    get_built_path,
    get_program_rows,
    run_tests,
)

RECORD = {"STOWAGE_RECORD": "run.jsonl"}


class Labels(RunTestCase):
    def run_in_each_mode(self, name, *arguments, **settings):
        """Yields the results of `name` under `stowage run`, linked with stowage::all, and both."""
        yield self.run_with_stowage(get_built_path(name), *arguments, **settings)
        (self.directory / "run.jsonl").unlink()
        yield self.run_command(get_built_path(f"{name}-all"), *arguments, **RECORD, **settings)
        yield self.run_with_stowage(get_built_path(f"{name}-all"), *arguments, **settings)

    def test_label_follows_realloc_and_ends_at_free(self):
        for settings in {}, {"STOWAGE_DEBUG": "1"}:
            runs = self.run_in_each_mode("labels", "leaks", **settings)
            for result, space in zip(runs, ("malloc", "host", "host")):
                self.assertEqual((result.returncode, result.stdout), (0, "error 0\n"), result.stderr)
                self.assert_leaks_as_marked("labels.c", self.load_report(), space)

    def test_label_of_untracked_memory_has_no_effect(self):
        result = self.run_command(get_built_path("labels"), "leaks")
        self.assertEqual((result.returncode, result.stdout, result.stderr), (0, "error 0\n", ""))

    def test_usage_and_marks_count_tracked_blocks(self):
        self.assertEqual(self.run_command(get_built_path("labels"), "usage").stdout, "0 64 0 0 0 0 0\n")
        self.assertEqual(self.run_command(get_built_path("labels-all"), "usage").stdout, "0 64 1000 8192 1 0 0\n")

    def test_growth_is_reported_by_label(self):
        for _ in self.run_in_each_mode("labels", "grow"):
            self.assertEqual(
                [row["label"] for row in get_program_rows(self.load_report(), "growing")], ["history", "leak_halo"]
            )

    def test_labelling_in_threads_and_forks_leaks_nothing(self):
        for scenario, output in ("threads", ""), ("forks", "0 100\n"), ("keep", "1600\n"):
            result = self.run_command(get_built_path("labels-all"), scenario, STOWAGE_LEAK_EXIT_CODE="9")
            self.assertEqual((result.returncode, result.stdout, result.stderr), (0, output, ""))

    def test_relabelling_does_not_hide_overflow(self):
        for result in self.run_in_each_mode("labels", "overrun"):
            self.assertIn('write past the end of "ghost cells"', result.stderr)

    def test_fortran_labels_any_type_and_rank(self):
        get_built_path("libstowage_fortran.so", "lib")
        lib = BUILD / "lib"
        for level in "-O0", "-O2":
            for name, link_flags in ("plain", []), ("linked", ["-lstowage_all"]):
                result = self.run_command(
                    find_program("gfortran"),
                    "-g",
                    level,
                    "-fcheck=all",
                    f"-I{BUILD}/include",
                    SOURCES / "labels.f90",
                    "-o",
                    name,
                    f"-L{lib}",
                    f"-Wl,-rpath,{lib}",
                    *link_flags,
                    "-lstowage_fortran",
                    "-lstowage",
                )
                self.assertEqual(result.returncode, 0, result.stderr)
            result = self.run_command("./plain")
            self.assertEqual((result.returncode, result.stdout, result.stderr), (0, "", ""))
            result = self.run_command("./linked", "tracked", **RECORD)
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertRegex(result.stdout, r'orphaned 800 bytes in 1 block\n.*"row".* at \S*labels.f90:')
            self.assert_leaks_as_marked("labels.f90", self.load_report())

    def test_mirror_inherits_host_label_with_any_limit(self):
        for limit, warnings in ("", 0), ("omp=1MiB", 1):
            for result in self.run_in_each_mode("mirrors", STOWAGE_LIMIT=limit):
                self.assertEqual(result.returncode, 0, result.stderr)
                self.assert_leaks_as_marked("mirrors.c", self.load_report())
                self.assertEqual(result.stderr.count('with 2097152 bytes for "pressure"'), warnings)
                self.assertNotRegex(result.stderr, INTERNAL_NAME_PATTERN + "|refused|rejected")

    def test_release_of_mapped_block_warns_with_label(self):
        for result in self.run_in_each_mode("mirrors"):
            for label, site in ("velocity", "release"), ("halo", "free"):
                self.assertRegex(
                    result.stderr,
                    rf'release of "{label}" .* still mapped to omp:0\n'
                    rf"  mapped at \S*mirrors.c:\d+\n"
                    rf"  release called at \S*{find_marked_site('mirrors.c', site)}\n",
                )
            self.assertNotIn('release of "pressure"', result.stderr)


run_tests()

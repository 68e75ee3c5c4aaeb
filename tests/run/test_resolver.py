"""Sites resolve to the same names in the command and in a program that links stowage::all."""

import json
import os
import shutil

from harness import STOWAGE, RunTestCase, find_program, get_built_path, get_program_rows, run_tests, summarize_leaks


class Resolver(RunTestCase):
    def load_lines(self, line_type):
        lines = map(json.loads, (self.directory / "run.jsonl").read_text().splitlines())
        return {line["id"]: line for line in lines if line["type"] == line_type}

    def record_both_ways(self, program, *arguments, **settings):
        """Yields after `stowage run` has written run.jsonl, and again after the linked program has."""
        self.run_with_stowage(get_built_path(program), *arguments, **settings)
        yield "command"
        self.run_command(get_built_path(program + "-all"), *arguments, STOWAGE_RECORD="run.jsonl", **settings)
        yield "linked"

    def test_suppression_applies_to_call_that_grows_runtime(self):
        for pattern, expected_status in ("create_handle", 0), ("unrelated", 1):
            for way in self.record_both_ways("pools", "steps", STOWAGE_SUPPRESS=pattern):
                result = self.run_command(STOWAGE, "report", "--fail-on-growth", "run.jsonl")
                self.assertEqual(result.returncode, expected_status, (way, pattern, result.stdout))

    def test_suppression_does_not_match_unresolved_module_name(self):
        for way in self.record_both_ways("labels", "leaks", STOWAGE_SUPPRESS="labels-all*,labels+*"):
            suppressed = [line for line in self.load_lines("series").values() if line.get("suppressed")]
            self.assertEqual(suppressed, [], way)

    def test_site_frame_indexes_frame_of_site(self):
        self.run_with_stowage("--wrapper", "xmalloc", get_built_path("leaks-O0"))
        stacks, frames = self.load_lines("stack"), self.load_lines("frame")
        series = [line for line in self.load_lines("series").values() if line["origin"] == "program" and "stack" in line]
        for line in series:
            frame = frames[stacks[line["stack"]]["frames"][line["site_frame"]]]
            self.assertIn(line["site"], [place["site"] for place in frame["places"]])
        self.assertGreater(max(line["site_frame"] for line in series), 0)

    def test_program_path_may_contain_any_bytes(self):
        directory = os.fsencode(self.directory) + b'/caf\xe9 100%41 "a>b":c'
        os.mkdir(directory)
        program = os.fsdecode(directory + b"/solver\xff\x1a")
        shutil.copy(get_built_path("misuse"), program)
        result = self.run_with_stowage(program, "overflow_last_block", "50000", "200")
        self.assertRegex(result.stderr, r"allocated at \S*misuse\.c:\d+")
        shutil.copy(get_built_path("leaks"), program)
        self.run_with_stowage(program)
        sites = {os.path.basename(row["site"]).split(":")[0] for row in get_program_rows(self.load_report())}
        self.assertEqual(sites, {"leaks.c"})

    def test_plugins_with_same_relative_path_keep_distinct_names(self):
        for name, size in ("alpha", 100), ("gamma", 3000):
            (self.directory / name).mkdir()
            source = f"void *volatile {name}_block; void {name}(void) {{ {name}_block = __builtin_malloc({size}); }}"
            compile_options = ["-g", "-shared", "-fPIC", "-Wl,--build-id=none", "-xc", "-", "-o", f"{name}/plugin.so"]
            self.assertEqual(self.run_command(find_program("cc"), *compile_options, stdin=source).returncode, 0)
        loader = """
            #include <dlfcn.h>
            #include <unistd.h>
            int main(int argc, char **argv)
            {
                for (int i = 1; i < argc && chdir(argv[i]) == 0; i++) {
                    void *plugin = dlopen("./plugin.so", RTLD_NOW);
                    ((void (*)(void))dlsym(plugin, argv[i]))();
                    if (dlclose(plugin) != 0 || chdir("..") != 0)
                        return 1;
                }
            }"""
        self.assertEqual(self.run_command("cc", "-xc", "-", "-o", "loader", "-ldl", stdin=loader).returncode, 0)
        self.run_and_compare("./loader", "alpha", "gamma")
        self.assertEqual(summarize_leaks(self.load_report()), [("alpha", 1, 100), ("gamma", 1, 3000)])


run_tests()

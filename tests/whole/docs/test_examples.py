"""Tests that examples.py detects incorrect examples. Takes the options of examples.py, without a page."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from examples import SKIP_STATUS, matches_output

OPTIONS = sys.argv[1:]
PROGRAM = """```c
/* solver.c */
#include <stdio.h>
#include <stowage/stowage.h>
int main(void)
{
    printf("%s from %s\\n", stow_space_name(stow_host()), __FILE__);
    fputs("then stderr\\n", stderr);
}
```
"""
TARGET_REGION = """```c
#include <omp.h>
int main(void)
{
    int on_host = 1;
#pragma omp target map(from : on_host)
    on_host = omp_is_initial_device();
    return on_host;
}
```
"""


class ExampleCheckerTest(unittest.TestCase):
    def assert_result(self, page_text, expected_status, expected_message, options=OPTIONS):
        with tempfile.TemporaryDirectory() as directory:
            page = Path(directory, "page.md")
            page.write_text(page_text)
            script = Path(__file__).with_name("examples.py")
            result = subprocess.run([sys.executable, script, *options, page], capture_output=True, text=True)
        self.assertEqual(result.returncode, expected_status, result.stdout + result.stderr)
        self.assertIn(expected_message, result.stdout)

    def test_matching_output_passes(self):
        self.assert_result(PROGRAM + "```text output\nhost from solver.c\nthen ...\n```\n", 0, ":1: ok")

    def test_mismatched_output_fails(self):
        self.assert_result(PROGRAM + "```text output\nhost from solver.c\n```\n", 1, "actual output")

    def test_program_that_does_not_compile_fails(self):
        self.assert_result("text\n\n```cpp\nint main() { undeclared(); }\n```\n", 1, "undeclared")

    def test_failing_program_in_a_list_fails(self):
        self.assert_result("- a\n  ```c\n  int main(void) { return 3; }\n  ```\n", 1, "exited with status 3")

    def test_matching_transcript_passes(self):
        self.assert_result(PROGRAM + "```console\n$ A=1 ./solver\n...\nhost from solver.c\n```\n", 0, ":11: ok")

    def test_mismatched_transcript_fails(self):
        self.assert_result(PROGRAM + "```console\n$ ./solver\nother text\n```\n", 1, "actual output")

    def test_fragment_found_in_source_passes(self):
        self.assert_result("```c fragment\n  #include <stowage/space.h>\n\n```\n", 0, ":1: ok")

    def test_fragment_missing_from_source_fails(self):
        self.assert_result("```c fragment\nstow_undeclared();\n```\n", 1, "stow_undeclared();")

    def test_unknown_attribute_fails(self):
        self.assert_result("```c fragmnet\nx\n```\n", 1, "unknown code block attribute")

    def test_target_region_runs_on_a_device_or_is_skipped(self):
        reduced_options = [option for option in OPTIONS if not option.startswith("--offload")]
        self.assert_result(TARGET_REGION, SKIP_STATUS, "skipped", reduced_options)
        if reduced_options != OPTIONS:
            self.assert_result(TARGET_REGION, 0, ":1: ok")

    def test_fortran_runs_or_is_skipped(self):
        page = "```fortran\nuse stowage\ncall stow_step\nstop 3\nend\n```\n"
        reduced_options = [option for option in OPTIONS if not option.startswith("--fortran")]
        self.assert_result(page, SKIP_STATUS, "skipped", reduced_options)
        if reduced_options != OPTIONS:
            self.assert_result(page, 1, "exited with status 3")

    def test_only_ellipsis_is_a_wildcard(self):
        self.assertTrue(matches_output("a ... z\n", "a (b) z\n"))
        self.assertTrue(matches_output("a\n  ...\nz\n", "a\nz\n"))
        self.assertTrue(matches_output("a\n  ...\nz\n", "a\nb\nc\nz\n"))
        self.assertFalse(matches_output("a.c\n", "abc\n"))
        self.assertFalse(matches_output("a\n", "a\nb\n"))


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])

import json
import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

from harness import MIB, SPECIAL_LABELS, PROGRAM, STOWAGE, CommandTestCase, select_fields, build_environment, main

CONTROL_CHARACTERS = "[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e]"


class Subcommands(CommandTestCase):
    def test_help_has_example_and_man_page_entry_for_every_command(self):
        names = re.findall(r"^  (\w+)  ", self.run_stowage("--help").stdout, re.MULTILINE)
        self.assertLessEqual({"report", "diff", "top", "html", "export", "spaces", "settings"}, set(names))
        for name in names:
            self.assertRegex(self.run_stowage(name, "--help").stdout, f"(?s)^Usage: stowage {name}.*Example")
            self.assertRegex(Path(os.environ["STOW_TEST_MAN_PAGE"]).read_text(), rf"\n\.[BS].*\b{name}\b")
        self.assertRegex(self.run_stowage("--version").stdout, r"^stowage \d+\.\d+\.\d+\n$")

    def test_invalid_usage_exits_2_with_reason(self):
        for arguments, message in [
            ("", "Usage"),
            ("repot", "unknown command"),
            ("report", "needs a file"),
            ("report --jsno x", "--jsno"),
            ("report -xy x", "-x"),
            ("diff x", "two files"),
            ("html x", "-o"),
            ("html x -o", "needs a value"),
            ("spaces x", "no arguments"),
            ("export --format svg x", "perfetto"),
            ("top --interval soon x", "soon"),
        ]:
            self.assertIn(message, self.run_stowage(*arguments.split(), status=2).stderr)

    def test_report_marks_short_run_as_not_judged(self):
        Path("run.jsonl").write_text(
            '{"type":"stowage","version":1,"kind":"recording"}\n{"type":"end","step":0,"ms":900}\n'
        )
        self.assertIn("Too short to judge growth", self.run_stowage("report", "--fail-on-growth", "run.jsonl").stdout)
        self.assertFalse(self.load_report()["growth_judged"])

    def test_gates_pass_clean_run(self):
        self.record_scenario("solve", 100, 100)
        text = self.run_stowage("report", "--fail-on-leak", "--fail-on-growth", "run.jsonl").stdout
        self.assertRegex(text, "(?s)No growth found.*No leaks.*Peak of host: 20.0 MiB")

    def test_color_requires_terminal(self):
        self.record_scenario("solve", 100, 0)
        self.assertNotIn("\x1b", self.run_stowage("report", "run.jsonl").stdout)
        for no_color, has_color in ("", True), ("1", False):
            controller, terminal = pty.openpty()
            subprocess.run(
                [STOWAGE, "report", "run.jsonl"],
                stdout=terminal,
                check=True,
                env=build_environment(TERM="xterm", NO_COLOR=no_color),
            )
            self.assertEqual(b"\x1b[" in os.read(controller, 4096), has_color)
            os.close(controller)
            os.close(terminal)

    def test_diff_lists_changes_by_label(self):
        self.record_scenario("solve", 100, 90, path="a")
        self.record_scenario("solve", 100, 60, path="b")
        changes = json.loads(self.run_stowage("diff", "--json", "b", "a").stdout)
        self.assertEqual(select_fields(changes["live"], "label", "bytes", "count"), [("halo", -960, -30)])
        self.assertRegex(self.run_stowage("diff", "a", "b").stdout, r'\+960 bytes .* \+30 blocks  "halo"')
        self.assertEqual(self.run_stowage("diff", "a", "a").stdout, "No change in what is live.\n")

    def test_top_follows_running_job_and_exits_when_finished(self):
        self.start_scenario("hang", STOWAGE_RECORD="run.jsonl")
        self.wait_until(lambda: re.search(r'64.0 MiB +1  "late"', self.run_stowage("top", "run.jsonl").stdout))
        views = self.run_stowage("top", "--count", 3, "--interval", "0.01", "run.jsonl").stdout
        self.assertEqual(views.count("still going"), 3)
        self.record_scenario("solve", 100, 0, path="done")
        self.assertEqual(self.run_stowage("top", "--count", 3, "done").stdout.count("Growing"), 1)

    def test_perfetto_export_has_counter_per_label(self):
        self.record_scenario("solve", 100, 60)
        events = json.loads(self.run_stowage("export", "--format", "perfetto", "run.jsonl").stdout)["traceEvents"]
        halo = [event for event in events if event["ph"] == "C" and event["name"].startswith("halo")]
        self.assertEqual(sorted({event["args"]["bytes"] for event in halo}), list(range(32, 1281, 32)))
        times = [event["ts"] for event in halo]
        self.assertEqual(times, sorted(set(times)))

    def test_folded_export_uses_requested_weight(self):
        self.record_scenario("solve", 100, 60)
        for weight, line in [
            ("live", "host;halo;solver.c:41 1280"),
            ("peak", f"host;scratch;solver.c:20 {16 * MIB}"),
            ("allocated", f"host;scratch;solver.c:20 {16 * MIB + 99000}"),
        ]:
            stacks = self.run_stowage("export", "--format", "folded", "--weight", weight, "run.jsonl").stdout
            self.assertIn(line, stacks.splitlines())

    def test_massif_export_is_readable_by_ms_print(self):
        if not shutil.which("ms_print"):
            self.skipTest("needs Valgrind's ms_print")
        self.record_scenario("solve", 1000, 1000)
        self.record_scenario("labels", "dump", *SPECIAL_LABELS, path="special")
        for path, expected in [
            ("run.jsonl", r"\(16,777,216B\) 0x0: scratch"),
            ("special", r"colon \\x23hash"),
            ("dump", r"colon \\x23hash"),
        ]:
            Path("massif").write_text(self.run_stowage("export", "--format", "massif", path).stdout, "utf-8")
            self.assertRegex(self.run_process("ms_print", "massif").stdout, rf"(?s)\(peak\).*{expected}")

    def test_special_labels_are_escaped_in_every_output(self):
        self.record_scenario("labels", "dump", *SPECIAL_LABELS)
        self.run_process(PROGRAM, "dump", "other")
        expected = {label.decode(errors="backslashreplace") for label in SPECIAL_LABELS}
        for path in "run.jsonl", "dump":
            self.assertEqual({row["label"] for row in self.load_report(path)["live"]}, expected)
            json.loads(self.run_stowage("export", "--format", "perfetto", path).stdout)
            for command in [
                "report",
                "report --json",
                "top",
                "diff other",
                "export --format massif",
                "export --format perfetto",
                "export --format folded",
            ]:
                text = self.run_stowage(*command.split(), path).stdout
                self.assertIn("%s%n", text)
                self.assertNotRegex(text, CONTROL_CHARACTERS)
            self.assertEqual([line.count(";") for line in text.splitlines()], [2] * len(SPECIAL_LABELS))

    def test_html_rejects_recording_or_unwritable_path_as_output(self):
        self.record_scenario("solve", 20, 0)
        self.assertIn("is a dump or recording", self.run_stowage("html", "-o", "run.jsonl", "x", status=2).stderr)
        self.assertIn("No such file", self.run_stowage("html", "run.jsonl", "-o", "no/page", status=2).stderr)
        self.assertTrue(self.load_report()["complete"])

    def test_spaces_lists_each_kind_or_unavailability_reason(self):
        lines = self.run_stowage("spaces", OMP_TARGET_OFFLOAD="disabled").stdout.splitlines()
        kinds = [family + kind for family in ("cuda", "hip", "sycl") for kind in ("", "-managed", "-pinned")]
        self.assertEqual({re.split("[: ]", line)[0] for line in lines}, {"host", "omp", *kinds})
        self.assertRegex(lines[0], "^host +available, host memory")
        self.assertRegex(lines[1], r"^omp +unavailable: \w")

    def test_settings_lists_effective_values(self):
        result = self.run_stowage("settings", STOWAGE_LIMIT="host=4GiB", STOWAGE_POOL="maybe")
        self.assertRegex(result.stdout, "(?s)STOWAGE_POOL=on\n.*STOWAGE_LIMIT=host=4GiB  ")
        self.assertIn("STOWAGE_POOL=maybe", result.stderr)


main()

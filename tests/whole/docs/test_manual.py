"""Checks the manual against the source tree and the build. Usage: test_manual.py BUILD_DIRECTORY [TEST_CLASS]."""

import ctypes
import itertools
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

from examples import (
    CODE_BLOCK_PATTERN, PROJECT_DIRECTORY, get_environment_without_settings, list_pages, matches_output,
    read_code_blocks,
)

BUILD_DIRECTORY = Path(sys.argv[1])
README = PROJECT_DIRECTORY / "README.md"


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_links(page):
    """Returns (target path, anchor) for each relative link on `page`. The anchor may be empty."""
    links = re.findall(r"\]\((?!\w+:)([^)# ]*)#?([^) ]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


class LinkTest(unittest.TestCase):
    def test_every_link_target_exists(self):
        for page in list_pages():
            for target, anchor in list_links(page):
                with self.subTest(page=page.name, target=target.name, anchor=anchor):
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, list_anchors(target))

    def test_readme_links_to_every_page(self):
        linked_paths = {target for target, _ in list_links(README)}
        self.assertEqual(set(list_pages()) - linked_paths - {README}, set())


class Setting(ctypes.Structure):
    """Mirrors `stow_setting`."""

    _fields_ = [(name, ctypes.c_char_p) for name in ("name", "value", "default_value", "meaning")]


def format_setting_rows():
    """Returns one Markdown table row for each setting that the library defines."""
    library = ctypes.CDLL(BUILD_DIRECTORY / "lib/libstowage.so")
    # The second element is padding, in case `stow_setting` gains fields.
    settings = (Setting * 2)()
    rows = []
    for index in itertools.count():
        if not library.stow_setting_get(ctypes.c_size_t(index), settings):
            return rows
        name, default, meaning = (getattr(settings[0], key).decode() for key in ("name", "default_value", "meaning"))
        default_cell = f" `{default}` " if default else " "
        rows.append(f"| `{name}` |{default_cell}| {meaning} |")


class SettingsTest(unittest.TestCase):
    maxDiff = None

    def test_reference_lists_exactly_the_library_settings(self):
        overview = read_prose(PROJECT_DIRECTORY / "docs/reference/settings.md").partition("\n## ")[0]
        documented_rows = [line for line in overview.splitlines() if line.startswith("| `")]
        self.assertTrue(documented_rows)
        self.assertEqual(documented_rows, format_setting_rows())


def get_help_text(*subcommand):
    return subprocess.check_output([BUILD_DIRECTORY / "bin/stowage", *subcommand, "--help"], text=True)


class OptionsTest(unittest.TestCase):
    def test_reference_mentions_every_option_in_help(self):
        reference = read_prose(PROJECT_DIRECTORY / "docs/reference/command.md")
        subcommands = re.findall(r"(?m)^  (\w+)  ", get_help_text())
        self.assertIn("report", subcommands)
        option_pattern = re.compile(r"--[a-z][a-z-]*")
        for subcommand in subcommands:
            with self.subTest(subcommand=subcommand):
                help_without_examples = get_help_text(subcommand).partition("\nExample")[0]
                options = set(option_pattern.findall(help_without_examples))
                self.assertEqual(options - set(option_pattern.findall(reference)), set())


class ReadmeTest(unittest.TestCase):
    def test_first_command_prints_the_documented_report(self):
        command_line, _, expected = read_code_blocks(README)[0].text.partition("\n")
        environment = get_environment_without_settings()
        environment["PATH"] = f"{BUILD_DIRECTORY / 'bin'}{os.pathsep}{environment['PATH']}"
        actual = subprocess.run(
            command_line.removeprefix("$ "), shell=True, env=environment, check=True, text=True,
            stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
        ).stderr
        # The forecast time depends on the machine, and a compiler cache may change the source directory.
        expected = re.sub("in about [^:]*", "in ...", expected).replace(" at swarm.c", " at ...swarm.c")
        self.assertTrue(matches_output(expected, actual), f"expected output:\n{expected}actual output:\n{actual}")


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *sys.argv[2:]])

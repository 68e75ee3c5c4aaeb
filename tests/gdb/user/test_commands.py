"""Usage: test_commands.py GDB SCRIPT SUBJECT LIBRARY. Runs the commands in a real gdb."""

import re
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

GDB, SCRIPT, SUBJECT, LIBRARY = sys.argv[1:5]
PRESSURE = '"pressure" (host, 800 bytes, 2 references)'
EXPECTED_OUTPUTS = {
    "whatis pressure": f"is the start of {PRESSURE}",
    "whatis pressure + 3": 'allocated at solver.c:88, step 2, in "setup"',
    "whatis pressure[99]": f"is 792 bytes into {PRESSURE}",
    "whatis (long)pressure + 800": f"is 0 bytes past the end of {PRESSURE}",
    "whatis pressure - 1": f"is 8 bytes before {PRESSURE}",
    "whatis on_device + 1": 'is 8 bytes into "on device" (gpu:1, 4096 bytes, 1 reference)',
    "whatis inner + 49": 'is 49 bytes into "inner" (host, 50 bytes, 1 reference, adopted)',
    "whatis inner + 50": 'is 1050 bytes into "large" (host/mesh, 3145728 bytes, 2 references)',
    "whatis large[7]": 'is 7 bytes into "large"',
    "whatis ((int *)large)[3]": 'is 12 bytes into "large"',
    "whatis *(long *)&pressure": f"is the start of {PRESSURE}",
    "whatis outside": 'is the start of "outside"',
    "whatis empty": 'is the start of "empty" (host, 0 bytes, 1 reference, kept)',
    "whatis released + 1": 'is 1 byte into "released" (host, 5000 bytes, released)',
    "whatis unprintable": r'"a\x1b[2J\x0a\"%s\xff"',
    "whatis untracked": "is not Stowage's",
    "whatis 0": "0x0 is not Stowage's",
    "whatis -1": "0xffffffffffffffff is not Stowage's",
    "whatis": "Usage: stowage whatis ADDRESS",
    "whatis absent": 'No symbol "absent"',
    "list": "7 live blocks, 3150775 bytes",
    "list --label 'on d*'": "1 live block, 4096 bytes",
    "list --site solver.c:*": f"{PRESSURE} allocated at solver.c:88, step 2",
    "list --space HOST": "6 live blocks",
    "list --space host/mesh": "1 live block, 3145728 bytes",
    "list --space gpu": "1 live block, 4096 bytes",
    "list --space gpu:1": "1 live block, 4096 bytes",
    "list --space gpu:0": "0 live blocks",
    "list --limit 7": "7 live blocks",
    "list --limit 2": "Stopped after 2 blocks",
    "list --limit many": "usage: stowage list",
    "": "Use `stowage list` or",
    "lst": "Use `stowage list` or",
}


def run_gdb(*commands):
    """Runs `commands` in one gdb session and returns the output of each."""
    arguments = [GDB, "-nx", "-batch", "-iex", "set debuginfod enabled off", "-x", SCRIPT, SUBJECT]
    for command in ("set may-call-functions off", *commands):
        arguments += ["-ex", command, "-ex", r"echo <end>\n"]
    run = subprocess.run(
        arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        text=True, errors="replace", timeout=120,
    )
    return run.stdout.split("<end>\n")[1:-1]


class CommandTests(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)
        self.core = self.directory / "core"

    def check_outputs(self, *start):
        outputs = run_gdb(*start, *(f"stowage {command}" for command in EXPECTED_OUTPUTS))[len(start) :]
        self.assertEqual(len(outputs), len(EXPECTED_OUTPUTS))
        for (command, expected), output in zip(EXPECTED_OUTPUTS.items(), outputs):
            with self.subTest(command):
                self.assertIn(expected, output)
                self.assertNotRegex(output, "Python|\x1b")

    def prepare_stripped_library(self, *options):
        """Creates a stripped copy of the library, and returns the gdb commands that run the subject with it."""
        copy = self.directory / Path(LIBRARY).name
        subprocess.run(["objcopy", "--strip-all", *options, LIBRARY, copy], check=True)
        return f"set environment LD_LIBRARY_PATH={self.directory}", "run"

    def test_commands_give_same_output_for_process_and_core(self):
        self.check_outputs("run", f"gcore {self.core}")
        self.check_outputs(f"core-file {self.core}")

    def test_list_works_in_fortran_and_cpp_frames(self):
        for output in run_gdb("run", "set language fortran", "stowage list", "set language c++",
                          "stowage list")[2::2]:
            self.assertIn(EXPECTED_OUTPUTS["list"], output)

    def test_list_limits_and_filters_many_blocks(self):
        _, bounded, filtered = run_gdb("run 300000", "stowage list", "stowage list --label pressure")
        self.assertEqual(len(re.findall("^0x", bounded, re.MULTILINE)), 200)
        self.assertIn("Stopped after 200 blocks", bounded)
        self.assertIn("1 live block, 800 bytes", filtered)

    def test_list_reports_missing_process(self):
        self.assertIn("Start the program", run_gdb("stowage list")[0])

    def test_list_reports_stripped_library(self):
        self.assertIn("no debug information", run_gdb(*self.prepare_stripped_library(), "stowage list")[-1])

    def test_commands_use_separate_debug_file(self):
        debug = self.directory / "stowage.debug"
        subprocess.run(["objcopy", "--only-keep-debug", LIBRARY, debug], check=True)
        start = self.prepare_stripped_library(f"--add-gnu-debuglink={debug}")
        self.assertIn(str(self.directory), run_gdb(*start, "info sharedlibrary libstowage")[-1])
        self.check_outputs(*start)

    def test_commands_report_core_without_records(self):
        for mask in "0x10", "0x14":
            set_filter = (
                "python with open(f'/proc/{gdb.selected_inferior().pid}/coredump_filter', 'w') "
                f"as file: file.write('{mask}')"
            )
            run_gdb("run", set_filter, f"gcore {self.core}")
            for output in run_gdb(f"core-file {self.core}", "stowage list", "stowage whatis 64")[1:]:
                self.assertIn("coredump_filter", output)

    def test_list_reports_segment_missing_from_core(self):
        output = run_gdb("run", f"gcore {self.core}", "print/x (long)'address_map.c'::span_tree_root")[-1]
        root = int(output.split()[-1], 16)
        core = bytearray(self.core.read_bytes())
        # Set p_filesz to 0 in the ELF program header of the segment that contains the root span.
        table, entry, count = struct.unpack_from("=32xQ14xHH", core)
        for header in range(table, table + entry * count, entry):
            start, size = struct.unpack_from("=16xQ16xQ", core, header)
            if start <= root < start + size:
                struct.pack_into("=Q", core, header + 32, 0)
        self.core.write_bytes(core)
        output = run_gdb(f"core-file {self.core}", "stowage list")[-1]
        self.assertIn("Cannot read Stowage's records", output)


unittest.main(argv=sys.argv[:1])

"""Usage: test_layers.py CHECKER CC. Runs the layer checker on small projects that violate each rule."""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CHECKER, CC = sys.argv[1:3]


def define_function(name, callee=None):
    body = f"void {callee}(void); {callee}();" if callee else ""
    return f"void {name}(void) {{ {body} }}\n"


def run_checker(files, object_directory="src/CMakeFiles/stowage.dir"):
    with tempfile.TemporaryDirectory() as directory:
        root, units = Path(directory), []
        (root / "build" / object_directory).mkdir(parents=True)
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        for index, name in enumerate(name for name in files if name.endswith(".c")):
            command = [CC, f"-I{root}/src", "-o", f"{object_directory}/{index}.o", "-c", str(root / name)]
            subprocess.run(command, cwd=root / "build", check=True)
            units.append({"directory": f"{root}/build", "command": " ".join(command), "file": str(root / name)})
        (root / "build/compile_commands.json").write_text(json.dumps(units))
        return subprocess.run([sys.executable, CHECKER, root, root / "build"], text=True, stdout=subprocess.PIPE)


class LayerTest(unittest.TestCase):
    def assert_accepted(self, *project):
        result = run_checker(*project)
        self.assertEqual((result.returncode, result.stdout), (0, ""))

    def assert_rejected(self, message, *project):
        result = run_checker(*project)
        self.assertEqual(result.returncode, 1)
        self.assertIn(message, result.stdout)

    def test_dependency_on_lower_layer_is_accepted(self):
        self.assert_accepted({"src/pool/a.h": "", "src/pool/a.c": define_function("a"),
                              "src/block/b.c": '#include "pool/a.h"\n' + define_function("b", callee="a")})

    def test_cycle_within_layer_is_accepted(self):
        self.assert_accepted({"src/pool/a.c": define_function("a", callee="b"),
                              "src/pool/b.c": define_function("b", callee="a")})

    def test_include_of_higher_layer_is_rejected(self):
        self.assert_rejected("src/pool/a.h includes src/block/b.h",
                             {"src/pool/a.h": '#include "block/b.h"\n', "src/block/b.h": ""})

    def test_call_to_higher_layer_without_include_is_rejected(self):
        self.assert_rejected("src/pool/a.c calls src/block/b.c",
                             {"src/pool/a.c": define_function("a", callee="b"), "src/block/b.c": define_function("b")})

    def test_tool_may_use_only_listed_directories(self):
        self.assert_accepted({"tools/stowage/x.h": '#include "format/a.h"\n', "src/format/a.h": ""})
        self.assert_rejected("tools/stowage/x.h includes src/pool/a.h",
                             {"tools/stowage/x.h": '#include "pool/a.h"\n', "src/pool/a.h": ""})
        self.assert_rejected("tools/x compiles src/pool/a.c", {"src/pool/a.c": ""}, "tools/CMakeFiles/x.dir")

    def test_tool_header_takes_precedence_over_library_header(self):
        self.assert_accepted({"tools/stowage/cli/x.h": '#include "report/a.h"\n', "tools/stowage/report/a.h": "",
                              "src/report/a.h": ""})

    def test_constructor_outside_init_is_rejected(self):
        for attribute in "__attribute__((constructor)) ", "[[gnu::constructor]] ":
            self.assert_rejected("belongs in src/init.c", {"src/pool/a.c": attribute + define_function("a")})

    def test_file_outside_all_layers_is_rejected(self):
        self.assert_rejected("src/misc/a.h is in no layer", {"src/misc/a.h": ""})


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])

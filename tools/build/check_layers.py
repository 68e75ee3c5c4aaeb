#!/usr/bin/env python3
"""Checks the dependencies between directories against the layers in docs/architecture.md.

A directory may include and call only itself and lower layers. Includes are read from the source text, and calls
from the object files of a finished build. Only src/init.c may have constructors, destructors and fork handlers.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# Lowest first. compiler.h has only macros and inline functions, so every layer may include it.
LAYERS = ("src/base/compiler.h", "src/format/", "src/base/", "spaces/", "src/stack/", "src/pool/", "src/accounting/",
          "src/debug/", "src/tag/", "src/block/", "src/transfer/", "src/view/", "src/scan/", "src/recorder/",
          "src/report/", "src/intercept/", "src/init.c")

# The directories of src/ from which each part of tools/ may include or compile files.
TOOL_DEPENDENCIES = {
    "tools/stowage/": ("src/format/",),
    "tools/symbolizer/": ("src/format/",),
    "tools/preload/": ("src/format/", "src/intercept/"),
}

INCLUDE_PATTERN = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.M)
COMMENT_PATTERN = re.compile(r"/\*.*?\*/", re.S)
INITIALIZER_PATTERN = re.compile(r"(__attribute__\(\(|gnu::)(con|de)structor|\bpthread_atfork\(")


def get_layer_index(path: str) -> int | None:
    return next((index for index, layer in enumerate(LAYERS) if path.startswith(layer)), None)


def check_dependency(source: str, verb: str, dependency: str) -> Iterator[str]:
    source_layer, dependency_layer = get_layer_index(source), get_layer_index(dependency)
    if source_layer is not None and (dependency_layer is None or dependency_layer > source_layer):
        yield f"{source} {verb} {dependency}, which is not in the same layer or a lower one"
    if source.startswith("tools/") and dependency.startswith("src/"):
        allowed = next((paths for tool, paths in TOOL_DEPENDENCIES.items() if source.startswith(tool)), ())
        if not dependency.startswith(allowed):
            yield f"{source} {verb} {dependency}, which TOOL_DEPENDENCIES in tools/build/check_layers.py does not allow"


def check_source_file(root: Path, file: Path) -> Iterator[str]:
    name, text = str(file.relative_to(root)), file.read_text()
    is_in_layer = get_layer_index(name) is not None
    if name.startswith("src/") and not is_in_layer:
        yield f"{name} is in no layer"
    # A tool's include directory comes before src/: both tools/stowage and src have a report/report.h.
    search_path = (file.parent, root.joinpath(*Path(name).parts[:2]), root / "src", root, root / "tools")
    for header in INCLUDE_PATTERN.findall(text):
        candidates = (directory / header for directory in search_path)
        if path := next((candidate for candidate in candidates if candidate.is_file()), None):
            yield from check_dependency(name, "includes", str(path.resolve().relative_to(root)))
    if is_in_layer and name != "src/init.c" and INITIALIZER_PATTERN.search(COMMENT_PATTERN.sub("", text)):
        yield f"{name} has a constructor, destructor or fork handler, which belongs in src/init.c"


def find_objects(root: Path, build_directory: Path) -> dict[str, dict[str, Path]]:
    """Maps each target, such as "src/stowage", to its object files by source path."""
    targets: dict[str, dict[str, Path]] = {}
    for unit in json.loads((build_directory / "compile_commands.json").read_text()):
        output = re.search(r' -o "?((.*)/CMakeFiles/([^/]+)\.dir/.*?\.o)\b', unit["command"])
        source = Path(unit["file"]).resolve()
        if output and source.is_relative_to(root):
            objects = targets.setdefault(f"{output[2]}/{output[3]}", {})
            objects[str(source.relative_to(root))] = Path(unit["directory"], output[1])
    return targets


def read_symbols(object_file: Path, nm_option: str) -> set[str]:
    listing = subprocess.check_output(["nm", "--extern-only", "--portability", nm_option, object_file], text=True)
    return {line.split()[0] for line in listing.splitlines()}


def check_calls(objects: dict[str, Path]) -> Iterator[str]:
    definitions = {name: source for source, path in objects.items() for name in read_symbols(path, "--defined-only")}
    for source, path in objects.items():
        callees = {definitions[name] for name in read_symbols(path, "--undefined-only") if name in definitions}
        for callee in sorted(callees):
            yield from check_dependency(source, "calls", callee)


def find_violations(root: Path, build_directory: Path) -> Iterator[str]:
    for directory in "src", "spaces", "tools":
        for file in sorted((root / directory).rglob("*")):
            if file.suffix in (".c", ".h", ".cpp", ".hpp", ".cu"):
                yield from check_source_file(root, file)
    for target, objects in find_objects(root, build_directory).items():
        if target == "src/stowage":
            yield from check_calls(objects)
        elif target.startswith("tools/"):
            for source in objects:
                yield from check_dependency(target, "compiles", source)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the project's root directory")
    parser.add_argument("build_directory", type=Path, help="a build directory with compile_commands.json")
    options = parser.parse_args()
    violations = list(find_violations(options.root.resolve(), options.build_directory))
    for violation in violations:
        print(violation)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())

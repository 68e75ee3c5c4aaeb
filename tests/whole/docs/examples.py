"""Compiles and runs the C, C++ and Fortran examples on a Markdown page.

A code block fenced as `c`, `cpp` or `fortran` is a complete program, which must compile without warnings and exit
with status 0. Its file is example.c (.cpp, .f90), unless its first line is a comment that holds only a file name. A
program that mentions stowage::all is linked with that library.

If the next code block is fenced as `text output`, it is the program's expected stdout and stderr. In expected output,
`...` matches any text within a line, and a line of only `...` matches any number of lines.

A `console` block is a `$ COMMAND` line followed by its expected output. The command can run any earlier program on
the page, as `./solver` for solver.c. Its exit status is ignored, since these examples demonstrate fatal errors.

A block marked as a fragment, as in `c fragment`, is not run. Each of its lines must appear in the project's source or
in a complete example.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections import namedtuple
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[3]
SUFFIX_BY_LANGUAGE = {"c": ".c", "cpp": ".cpp", "c++": ".cpp", "fortran": ".f90"}
SKIP_STATUS = 77
TIMEOUT_SECONDS = 120
CODE_BLOCK_PATTERN = re.compile(
    r"^[ \t]*(?P<fence>`{3,}|~{3,})(?P<info>[^`\n]*)\n(?P<text>.*?)(?:^[ \t]*(?P=fence)+[ \t]*$|\Z)",
    re.MULTILINE | re.DOTALL,
)

CodeBlock = namedtuple("CodeBlock", "line_number language attributes text")


class ExampleFailed(Exception):
    pass


class ExampleSkipped(Exception):
    pass


def list_pages():
    return [PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/**/*.md"))]


def read_code_blocks(page):
    text = page.read_text(encoding="utf-8")
    blocks = []
    for match in CODE_BLOCK_PATTERN.finditer(text):
        language, *attributes = match["info"].lower().split() or [""]
        line_number = text.count("\n", 0, match.start()) + 1
        blocks.append(CodeBlock(line_number, language, attributes, textwrap.dedent(match["text"])))
    return blocks


def is_program(block):
    return block.language in SUFFIX_BY_LANGUAGE and not block.attributes


def is_expected_output(block):
    return (block.language, block.attributes) == ("text", ["output"])


def collect_compiled_lines(page):
    """Returns the stripped lines of the project's source, and of the complete examples in the manual and `page`."""
    sources = [
        path.read_text(encoding="utf-8")
        for directory in ("include", "src", "spaces", "tools", "tests")
        for path in (PROJECT_DIRECTORY / directory).rglob("*")
        if path.suffix in (".c", ".h", ".cpp", ".hpp", ".cu", ".f90")
    ]
    for path in (page, *list_pages()):
        sources += [block.text for block in read_code_blocks(path) if is_program(block)]
    return {line.strip() for source in sources for line in source.splitlines()}


def check_fragment(block, page):
    compiled_lines = collect_compiled_lines(page) | {""}
    unmatched_lines = [line for line in block.text.splitlines() if line.strip() not in compiled_lines]
    if unmatched_lines:
        raise ExampleFailed("no compiled source has these lines:\n" + "\n".join(unmatched_lines))


def matches_output(expected, actual):
    pattern = "".join(
        r"(?:[^\n]*\n)*?"
        if line.strip() == "..."
        else ".*?".join(map(re.escape, line.rstrip().split("..."))) + "\n"
        for line in expected.rstrip().splitlines()
    )
    actual = "".join(line.rstrip() + "\n" for line in actual.rstrip().splitlines())
    return re.fullmatch(pattern, actual, re.DOTALL) is not None


def check_output(expected, actual):
    if not matches_output(expected, actual):
        raise ExampleFailed(f"expected output:\n{expected}actual output:\n{actual}")


def get_environment_without_settings():
    return {name: value for name, value in os.environ.items() if not name.startswith("STOWAGE_")}


def run_command(command, directory, check_status=True):
    """Runs `command` in `directory`, and returns its interleaved stdout and stderr."""
    result = subprocess.run(
        command, cwd=directory, env=get_environment_without_settings(), timeout=TIMEOUT_SECONDS, encoding="utf-8",
        errors="replace", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )
    if check_status and result.returncode != 0:
        raise ExampleFailed(f"{' '.join(command)} exited with status {result.returncode}:\n{result.stdout}")
    return result.stdout


def select_compiler_command(block, options):
    """Uses the oldest language standards that the public headers support."""
    if re.search(r'omp target|"omp[":]', block.text) and not options.offload:
        raise ExampleSkipped("the omp space was not built")
    if block.language == "fortran":
        if not options.fortran:
            raise ExampleSkipped("the Fortran module was not built")
        return [options.fortran, "-std=f2018", f"-I{options.build.resolve()}/include"]
    is_c = block.language == "c"
    standard = "-std=gnu11" if is_c else "-std=c++17"
    if "omp target" in block.text:
        return [*options.offload, "--driver-mode=gcc" if is_c else "--driver-mode=g++", standard]
    openmp_flags = ["-fopenmp"] if re.search(r"pragma omp|STOW_PRAGMA\(omp", block.text) else []
    return [options.cc if is_c else options.cxx, standard, *openmp_flags]


def compile_program(block, directory, options):
    """Compiles `block` in `directory`, and returns the executable's name."""
    name_comment = re.match(r"(?://|/\*|!) *([\w-]+\.(?:c|cpp|[fF]90)) *(?:\*/)?\n", block.text)
    source = Path(directory, name_comment[1] if name_comment else "example" + SUFFIX_BY_LANGUAGE[block.language])
    library_directory = options.build.resolve() / "lib"
    libraries = ["-lstowage_fortran"] if block.language == "fortran" else []
    if "stowage::all" in block.text:
        if not (library_directory / "libstowage_all.so").exists():
            raise ExampleSkipped("stowage::all was not built")
        libraries.append("-lstowage_all")
    source.write_text(block.text, encoding="utf-8")
    command = [
        *select_compiler_command(block, options), "-g", "-Wall", "-Wextra", "-Werror", f"-I{PROJECT_DIRECTORY}/include",
        source.name, "-o", source.stem, f"-L{library_directory}", f"-Wl,-rpath,{library_directory}", *libraries,
        "-lstowage", "-lm", "-pthread",
    ]
    run_command(command, directory)
    return source.stem


def check_program(block, next_block, directory, options):
    executable = compile_program(block, directory, options)
    # Line buffering interleaves stdout and stderr as a terminal does.
    output = run_command(["stdbuf", "-oL", f"./{executable}"], directory)
    if next_block and is_expected_output(next_block):
        check_output(next_block.text, output)


def check_transcript(block, directory):
    command_line, expected = block.text.split("\n", 1)
    check_output(expected, run_command(["env", *command_line.split()[1:]], directory, check_status=False))


def check_block(block, next_block, directory, options):
    if block.language == "console":
        check_transcript(block, directory)
    elif is_program(block):
        check_program(block, next_block, directory, options)
    elif block.attributes == ["fragment"]:
        check_fragment(block, options.page)
    else:
        raise ExampleFailed(f"unknown code block attribute: {' '.join(block.attributes)}")


def check_page(options, directory):
    """Checks every example on `options.page`, building in `directory`. Returns the exit status."""
    blocks = read_code_blocks(options.page)
    has_failure = has_skip = False
    for block, next_block in zip(blocks, [*blocks[1:], None]):
        if block.language not in (*SUFFIX_BY_LANGUAGE, "console"):
            continue
        location = f"{options.page}:{block.line_number}"
        try:
            check_block(block, next_block, directory, options)
            print(f"{location}: ok")
        except ExampleSkipped as reason:
            print(f"{location}: skipped: {reason}")
            has_skip = True
        except (ExampleFailed, subprocess.TimeoutExpired) as reason:
            print(f"{location}: {reason}")
            has_failure = True
    return 1 if has_failure else SKIP_STATUS if has_skip else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, required=True, help="the build directory")
    parser.add_argument("--cc", default="cc")
    parser.add_argument("--cxx", default="c++")
    parser.add_argument("--fortran", help="the compiler that built the Fortran module")
    parser.add_argument("--offload", action="append", help="one argument of the offloading compiler's command line")
    parser.add_argument("page", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        return check_page(options, directory)


if __name__ == "__main__":
    sys.exit(main())

"""The benchmark rows: each workload, its baseline and its target."""

from dataclasses import dataclass

ALLOCATORS = ("stowage", "glibc", "mimalloc", "talloc", "kokkos")
TOOLS = ("heaptrack", "lsan", "valgrind")
COLUMNS = ("stowage", "run", *ALLOCATORS[1:], *TOOLS)


@dataclass(frozen=True)
class Run:
    """A program in the build tree. The result is its output, or its total CPU time if `is_timed`."""

    program: str
    arguments: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = ()
    is_timed: bool = False


@dataclass(frozen=True)
class Row:
    """Runs by column name. A run that has a baseline is shown as a ratio to the baseline's result in the same round."""

    name: str
    runs: dict[str, Run]
    baselines: dict[str, Run]
    target: float | None = None
    unit: str = "ns"


def make_run(program: str, name: str, **environment: str) -> Run:
    """`name` is a workload, optionally followed by a space and its count."""
    return Run(f"bench/bench-{program}", tuple(name.split()), tuple(environment.items()))


def make_allocator_runs(name: str, exclude: tuple[str, ...] = ()) -> dict[str, Run]:
    return {each: make_run(each, name) for each in ALLOCATORS if each not in exclude}


def make_comparison_row(title: str, name: str, target: float | None, baseline: str = "",
                        exclude: tuple[str, ...] = ()) -> Row:
    runs = make_allocator_runs(name, exclude)
    return Row(title, runs, dict.fromkeys(runs, make_run("glibc", baseline or name)), target)


def make_row(title: str, run: Run, baseline: Run | None, target: float | None = None,
             unit: str = "ns") -> Row:
    return Row(title, {"stowage": run}, {"stowage": baseline} if baseline else {}, target, unit)


def make_feature_row(title: str, name: str, target: float | None = None) -> Row:
    return make_row(title, make_run("features", name), make_run("glibc", "pair"), target)


def make_memory_row(title: str, name: str, target: float | None, unit: str) -> Row:
    return make_row(title, make_run("patterns", name), None, target, unit)


def make_tracked_run(program: str, name: str) -> Run:
    return Run("bench/tracked", (program, *name.split()))


def make_habit_row(title: str, name: str, target: float | None, unit: str = "ns", as_ratio: bool = True) -> Row:
    """Measures libstowage, and malloc under `stowage run`. glibc is the baseline if `as_ratio`, else a column."""
    runs = {"stowage": make_run("habits", name), "run": make_tracked_run("habits-glibc", name)}
    plain = make_run("habits-glibc", name)
    if as_ratio:
        return Row(title, runs, dict.fromkeys(runs, plain), target, unit)
    return Row(title, {**runs, "glibc": plain}, {}, target, unit)


def make_scaling_row(title: str, name: str, base_count: int, **environment: str) -> Row:
    return make_row(title, make_run("features", f"{name} {10 * base_count}", **environment),
                    make_run("features", f"{name} {base_count}", **environment))


def make_solver_run(program: str) -> Run:
    return Run(program, ("--size", "128", "--steps", "1000", "host"), is_timed=True)


def make_tool_row(title: str, name: str, target: float | None, exclude: tuple[str, ...] = ()) -> Row:
    """Measures the total CPU time under each tool, including the tool's child processes and report."""
    runs = {each: Run(f"bench/under-{each}", (name,), is_timed=True)
            for each in ("stowage", *TOOLS) if each not in exclude}
    plain = Run("bench/under-glibc", (name,), is_timed=True)
    return Row(title, runs, dict.fromkeys(runs, plain), target)


def make_view_rows(title: str, name: str, raw: str, target: float | None) -> list[Row]:
    """Compares the kernel `name` with the raw-indexing kernel `raw`, for each compiler and optimisation level."""
    def make_kernel_run(build: str, name: str) -> Run:
        return make_run("views-" + build.replace(" ", ""), name,
                        OMP_NUM_THREADS="2", OMP_WAIT_POLICY="passive")

    return [make_row(f"Views: {title}, {build}", make_kernel_run(build, name), make_kernel_run(build, raw), target)
            for build in ("gcc -O2", "gcc -O3", "clang -O2", "clang -O3")]


# Debian's Kokkos is not thread-safe.
NOT_THREAD_SAFE = ("kokkos",)
RECORDING = {"STOWAGE_RECORD": "recording.jsonl"}

ALLOCATOR_ROWS = [
    make_comparison_row("Allocate and release 64 bytes", "pair", 1.4),
    make_comparison_row("Replace among 100,000 of 16 B to 64 KiB, uniform", "replace-wide", 0.6),
    make_comparison_row("Replace among 100,000 of 16 B to 64 KiB, log-uniform",
                        "replace-wide-logarithmic", 0.6),
    make_comparison_row("Replace among 1,000,000 of 16 B to 1 KiB", "replace-small", 1.9),
    make_comparison_row("Replace among 1,000 of 1 KiB to 4 MiB", "replace-large", None),
    make_comparison_row("Allocate and release 64 bytes, beside a live block", "pair-beside-live", 1.4),
    make_comparison_row("Release on another thread", "hand-over", None, exclude=NOT_THREAD_SAFE),
    make_comparison_row("Grow 64 MiB to 128 MiB", "grow", None),
]

SECTIONS = {
    "A solver's habits, as a multiple of glibc's figure": [
        *(make_habit_row(f"Sum over {count} arrays of {size:,} bytes", f"sum-{count} {size}", 1.15)
          for count in (8, 20, 40) for size in (4096, 8000, 64000, 262144, 524288)),
        make_habit_row("A barely used 200 MiB calloc in each step: time", "sparse-time", 2),
        make_habit_row("Phases of changing sizes, 1% survive: time", "survivors-time", 2.5),
        make_habit_row("Phases of changing sizes, 1% survive: memory", "survivors-peak", 1.3, "MiB"),
        make_habit_row("Every other of 140,000 blocks released: memory", "holes-peak", 2, "MiB"),
    ],
    # The first three targets are glibc's result on a busy machine, plus 96, 24 and 24 MiB.
    "A solver's habits, as measured": [
        make_habit_row("256 idle threads", "idle-threads", 140, "MiB", as_ratio=False),
        make_habit_row("500 untouched callocs of 40 MiB", "untouched", 26, "MiB", as_ratio=False),
        make_habit_row("A barely used 200 MiB calloc in each step", "sparse-peak", 26, "MiB", as_ratio=False),
        make_habit_row("Every other of 140,000 blocks released", "holes-mappings", 5000, "mappings", as_ratio=False),
    ],
    "The time for each item, at ten times as many": [
        make_scaling_row("20,000 idle device blocks of 600 KB", "among-idle-blocks", 2000),
        make_scaling_row("Recording 16,000 child spaces", "many-children", 1600, **RECORDING),
    ],
    "As a multiple of glibc's time": ALLOCATOR_ROWS,
    "As a multiple of another time": [
        Row("Two threads, one label / one thread", make_allocator_runs("pair-two-threads", NOT_THREAD_SAFE),
            make_allocator_runs("pair-one-thread", NOT_THREAD_SAFE), 1.3),
        make_comparison_row("Allocate, fill, release 64 MiB / fill resident", "fill-fresh", 1.2,
                            baseline="fill-resident"),
        make_row("OpenMP device pair / omp_target_alloc", make_run("stowage", "pair-on-device"),
                 make_run("omp", "pair-on-device")),
        make_row("OpenMP device blocks of 256 B to 4 MiB / the same", make_run("stowage", "replace-on-device"),
                 make_run("omp", "replace-on-device")),
        make_row("Example solver, unchecked / on malloc", make_solver_run("tools/examples/stowage-heat-unchecked"),
                 make_solver_run("tools/examples/stowage-heat-malloc"), 1.01),
        make_row("Example solver, checked / on malloc", make_solver_run("prefix/bin/stowage-heat"),
                 make_solver_run("tools/examples/stowage-heat-malloc"), 1.1),
        make_row("Pair with the recorder / without", make_run("stowage", "pair", **RECORDING),
                 make_run("stowage", "pair"), 1.1),
    ],
    "As a multiple of raw indexing": [
        *make_view_rows("2-D stencil", "square_loop", "square_raw", 1.2),
        *make_view_rows("3-D stencil", "cube_loop", "cube_raw", 1.2),
        *make_view_rows("27-point stencil", "wide_loop", "wide_raw", 1.2),
        *make_view_rows("2-D stencil on threads", "square_threads_loop", "square_threads_raw", 1.2),
        *make_view_rows("3-D stencil on threads", "cube_threads_loop", "cube_threads_raw", 1.2),
        *(row for size, prefix in (("in cache", ""), ("of 160 MB", "large_"))
          for form, name in (("spans", "sparse"), ("nested", "rows"))
          for mode, suffix, target in (("", "loop", 1.5), (", no continue", "stopping", 1.2))
          for row in make_view_rows(f"sparse product {size}, {form}{mode}", f"{prefix}{name}_{suffix}",
                                    f"{prefix}sparse_raw", target)),
        *make_view_rows("2-D, plain STOW_AT", "square_plain", "square_raw", None),
        *make_view_rows("2-D, STOW_NO_BOUNDS_CHECK", "square_unchecked", "square_raw", None),
    ],
    "As a multiple of glibc's 64-byte pair": [
        make_feature_row("Interior lookup among 1,000", "lookup-few", 1),
        make_feature_row("Interior lookup among 100,000", "lookup-many", 3),
        make_feature_row("Retain and release", "retain"),
        make_feature_row("Pair, from a shared library", "pair-in-library"),
        make_feature_row("Pair, label in a buffer", "label-in-buffer"),
        make_feature_row("Pair, 64 rotating labels", "labels-rotating"),
        make_feature_row("Pair, 64 formatted labels", "labels-formatted", 4.5),
        make_feature_row("Pair, a new formatted label each time", "labels-ever-new"),
        make_feature_row("Pair, in a child space", "pair-in-child", 2),
        make_feature_row("Pair, under a limit", "pair-under-limit", 1.7),
        make_feature_row("Reallocation, in steps of 16 bytes", "small-realloc", 2.5),
        make_row("stowage run, malloc in a linked program", make_tracked_run("features", "malloc-pair"),
                 make_run("glibc", "pair"), 4),
        make_row("Pair, STOWAGE_DEBUG", make_run("stowage", "pair", STOWAGE_DEBUG="1"),
                 make_run("glibc", "pair"), 20),
    ],
    # Valgrind would take minutes on the last two rows.
    "Under a tool, as a multiple of the plain run": [
        make_tool_row("stowage run, allocation-heavy: remeshing", "remesh", 1.5),
        make_tool_row("stowage run, nothing but malloc and free", "pairs", None, exclude=("valgrind",)),
        make_tool_row("stowage run, compute-bound: Jacobi sweeps", "relax", 1.02, exclude=("valgrind",)),
    ],
    "Memory under stowage run, as a multiple of glibc's": [
        make_row(f"stowage run, 3 million nodes of {size} bytes", make_tracked_run("unconverted", f"nodes-{size}"),
                 make_run("unconverted", f"nodes-{size}"), target, "MiB")
        for size, target in ((24, 1.55), (56, 1.3))
    ],
    "As measured": [
        Row("stowage run, resident after malloc_trim",
            {"stowage": make_tracked_run("unconverted", "trimmed"), "glibc": make_run("unconverted", "trimmed")},
            {}, 24, "MiB"),
        make_row("stow_step, recording 100 changing labels", make_run("features", "step", **RECORDING),
                 None, 10000),
        *(make_row(f"Search for orphans, {title}", make_run("features", name, STOWAGE_LEAKS="off"), None, target, unit)
          for title, name, target, unit in (("256 MiB of numbers", "numbers", 1, "ns a byte"),
                                            ("2.5 GiB of numbers", "numbers-tenfold", 1, "ns a byte"),
                                            ("a million blocks", "list", 1000, "ns a block"),
                                            ("ten million blocks", "list-tenfold", 1000, "ns a block"))),
        Row("Overhead on a 64-byte block", make_allocator_runs("overhead"), {}, 104, "bytes"),
        make_memory_row("Overhead on blocks from 1 KiB", "overhead-from-1k", 20, "%"),
        make_memory_row("Five million short-lived labels", "distinct-labels", 16, "MiB"),
        make_memory_row("5 MiB of messages between threads", "messages", 64, "MiB"),
        make_memory_row("Ten thousand short-lived threads", "short-threads", 32, "MiB"),
        make_memory_row("Phases of 512 MiB, peak / 512 MiB", "phases", 2, "x"),
        make_memory_row("Arrays reallocated 3% larger / live bytes", "arrays-reallocated", 1.5, "x"),
        make_memory_row("Arrays replaced 3% larger / live bytes", "arrays-replaced", 1.5, "x"),
        make_memory_row("Left after ten million blocks and a trim", "many-blocks", None, "MiB"),
    ],
}

"""The gdb commands `stowage list` and `stowage whatis`. Load them with `source stowage-gdb.py`.

They only read memory, so they also work on a core file. Struct layouts come from the library's debug information. The
bit packing of a record's words is not in that information, and follows `struct record` in src/accounting/accounting.h.
"""

import argparse
import fnmatch
import os
import sys
from typing import Callable, Dict, Iterator, List, NamedTuple, NoReturn, Optional, Set, Tuple

import gdb

DEFAULT_LIMIT = 200
PAGE_SIZE = 4096
MAX_STRING_LENGTH = 2048
LOW_32_BITS = 0xFFFFFFFF

NOT_LOADED_MESSAGE = (
    "libstowage is not loaded. Start the program or open a core file first. A core must be complete "
    "and contain the process's private memory (see `ulimit -c`, and coredump_filter in core(5)), and "
    "gdb must find the library (see `info sharedlibrary`)."
)

Fields = Dict[str, int]


def escape_unprintable(text: str) -> str:
    """Escapes control characters in `text`, and characters that gdb's host charset cannot encode."""
    escaped = "".join(
        c if c.isprintable() else "".join(f"\\x{b:02x}" for b in c.encode(errors="surrogateescape"))
        for c in text
    )
    return escaped.encode(gdb.host_charset(), "backslashreplace").decode(gdb.host_charset())


def quote_string(text: str) -> str:
    return '"' + escape_unprintable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def make_unreadable_error(address: int) -> gdb.GdbError:
    return gdb.GdbError(
        f"Cannot read Stowage's records at {address:#x}. The core file is truncated or omits "
        "private memory (see `ulimit -c`, and coredump_filter in core(5)), or the library is not "
        "the one that the process used."
    )


def read_memory(address: int, size: int) -> bytes:
    try:
        return bytes(gdb.selected_inferior().read_memory(address, size))
    except gdb.MemoryError:
        raise make_unreadable_error(address) from None


def read_string(address: int) -> str:
    text = b""
    while address and b"\0" not in text and len(text) < MAX_STRING_LENGTH:
        cursor = address + len(text)
        text += read_memory(cursor, min(256, PAGE_SIZE - cursor % PAGE_SIZE))
    return text.partition(b"\0")[0].decode(errors="surrogateescape")


class Layout:
    """Decodes a struct's integer fields from raw bytes, which is much faster than using gdb.Value."""

    def __init__(self, struct: gdb.Type, names: str) -> None:
        self.size: int = struct.sizeof
        self.field_ranges: Dict[str, Tuple[int, int]] = {}
        for name in names.split():
            if name not in struct.keys():
                raise gdb.GdbError(
                    f"{struct} has no {name}. Use the stowage-gdb.py installed with this library."
                )
            start = struct[name].bitpos // 8
            self.field_ranges[name] = start, start + struct[name].type.sizeof

    def unpack_fields(self, data: bytes, offset: int = 0) -> Fields:
        return {
            name: int.from_bytes(data[offset + start : offset + end], sys.byteorder)
            for name, (start, end) in self.field_ranges.items()
        }

    def read_fields(self, address: int) -> Fields:
        return self.unpack_fields(read_memory(address, self.size))

    def extract_column(self, data: bytes, name: str) -> List[int]:
        """Returns the 64-bit field `name` of each struct in the array `data`."""
        return memoryview(data).cast("Q")[self.field_ranges[name][0] // 8 :: self.size // 8].tolist()


class AllocationGroup(NamedTuple):
    label: str
    space: str
    site: str
    region: str
    kept: bool


class Block(NamedTuple):
    data: int
    size: int
    refs: int
    id: int
    step: int
    group: int
    adopted: bool


class Heap:
    """The library's state in the selected process. Create a new instance for each command."""

    def __init__(self) -> None:
        self.library = self.find_library()
        self.span = self.get_layout(
            "span", "first_data records stride block_count size_class start end subtree_end left right"
        )
        self.record = self.get_layout("record", "state id_and_step size_and_flags group")
        self.group = self.get_layout("allocation_group", "label space site region kept owner min_block_id")
        self.site = self.get_layout("site", "text")
        self.space = self.get_layout("stow_space", "name")
        self.header_size: int = self.find_symbol("stow_header", gdb.SYMBOL_STRUCT_DOMAIN).type.sizeof
        self.adopted_class = int(self.find_symbol("CLASS_ADOPTED").value())
        self.groups: Dict[int, AllocationGroup] = {}

        self.root = self.read_integer(self.find_symbol("span_tree_root"))
        self.step = self.read_integer(self.find_symbol("current_step"))
        # For memory that a core omits, gdb returns zeros or the library file's bytes, so check a known value.
        host = int(self.find_symbol("host_space").value().address)
        if read_string(self.space.read_fields(host)["name"]) != "host":
            raise make_unreadable_error(host)

    @staticmethod
    def find_library() -> gdb.Objfile:
        """Returns the object file with libstowage's debug information, which may be a separate debug file."""
        files = [
            file
            for file in gdb.objfiles()
            if os.path.basename((file.owner or file).filename).startswith("libstowage.so")
        ]
        if not files or not gdb.selected_inferior().threads():
            raise gdb.GdbError(NOT_LOADED_MESSAGE)
        for file in files:
            if file.lookup_static_symbol("span", gdb.SYMBOL_STRUCT_DOMAIN):
                return file
        raise gdb.GdbError(
            f"{files[0].filename} has no debug information. Install it without stripping, or give "
            "gdb its separate debug file (see `set debug-file-directory`)."
        )

    def find_symbol(self, name: str, domain: int = gdb.SYMBOL_VAR_DOMAIN) -> gdb.Symbol:
        """Looks up `name` only in the library, because the program may define the same name."""
        library = self.library
        found = library.lookup_static_symbol(name, domain)
        found = found or library.lookup_global_symbol(name, domain)
        if not found:
            raise gdb.GdbError(
                f"{library.filename} has no {name}. Use the stowage-gdb.py installed with it."
            )
        return found

    def get_layout(self, struct: str, names: str) -> Layout:
        return Layout(self.find_symbol(struct, gdb.SYMBOL_STRUCT_DOMAIN).type, names)

    @staticmethod
    def read_integer(symbol: gdb.Symbol) -> int:
        return int.from_bytes(read_memory(int(symbol.value().address), symbol.type.sizeof), sys.byteorder)

    def iterate_spans(self, low: int = 0, high: int = 2**64) -> Iterator[Fields]:
        """Yields the spans that overlap `low` to `high` in address order, enclosing spans first."""
        ancestors: List[Fields] = []
        visited: Set[int] = set()  # The tree may have a cycle if a thread was stopped while updating it.
        address = self.root
        while True:
            while address and address not in visited:
                visited.add(address)
                span = self.span.read_fields(address)
                if not span["end"]:
                    raise make_unreadable_error(address)
                if span["subtree_end"] <= low:
                    break
                ancestors.append(span)
                address = span["left"]
            if not ancestors or ancestors[-1]["start"] > high:
                return
            span = ancestors.pop()
            if span["end"] > low:
                yield span
            address = span["right"]

    def make_block(self, span: Fields, index: int, record: Fields) -> Block:
        return Block(
            data=span["first_data"] + index * span["stride"],
            size=record["size_and_flags"] >> 16,
            refs=record["state"] & LOW_32_BITS,
            id=record["id_and_step"] >> 32 << 32 | record["state"] >> 32,
            step=self.step - ((self.step - record["id_and_step"]) & LOW_32_BITS),
            group=record["group"],
            adopted=span["size_class"] == self.adopted_class,
        )

    def iterate_live_blocks(self, predicate: Callable[[AllocationGroup], bool]) -> Iterator[Block]:
        is_match: Dict[int, bool] = {}
        for span in self.iterate_spans():
            if not span["block_count"]:
                continue
            data = read_memory(span["records"], span["block_count"] * self.record.size)
            groups = self.record.extract_column(data, "group")
            if not any(is_match.get(group, True) for group in set(groups) - {0}):
                continue
            for index, state in enumerate(self.record.extract_column(data, "state")):
                if not state & LOW_32_BITS:
                    continue
                group = groups[index]
                if group not in is_match:
                    is_match[group] = predicate(self.read_group(group))
                if is_match[group]:
                    yield self.make_block(span, index, self.record.unpack_fields(data, index * self.record.size))

    def iterate_nearby_blocks(self, address: int) -> Iterator[Block]:
        """Yields the live or released blocks on either side of `address`, starting with the outermost span."""
        for span in self.iterate_spans(address, address):
            block_index = (address - span["first_data"]) // span["stride"] if span["stride"] else 0
            for index in (block_index, block_index + 1):
                if 0 <= index < span["block_count"]:
                    record = self.record.read_fields(span["records"] + index * self.record.size)
                    if record["group"]:
                        yield self.make_block(span, index, record)

    def read_group(self, address: int) -> AllocationGroup:
        if address not in self.groups:
            group = self.group.read_fields(address)
            if not group["space"]:
                raise make_unreadable_error(address)
            self.groups[address] = AllocationGroup(
                label=read_string(group["label"]),
                space=read_string(self.space.read_fields(group["space"])["name"]),
                site=read_string(self.site.read_fields(group["site"])["text"]),
                region=read_string(group["region"]),
                kept=bool(group["kept"]),
            )
        return self.groups[address]

    def has_valid_group(self, block: Block) -> bool:
        """Returns False if `block` is released and its group has since been closed or reused."""
        group = self.group.read_fields(block.group)
        return bool(block.refs or group["owner"] and block.id >= group["min_block_id"])

    def describe_block(self, block: Block) -> Tuple[str, str]:
        """Returns a summary of `block` and a description of its allocation site."""
        group = self.read_group(block.group)
        attributes = [escape_unprintable(group.space), format_count(block.size, "byte")]
        attributes.append(format_count(block.refs, "reference") if block.refs else "released")
        attributes += ["kept"] * group.kept + ["adopted"] * block.adopted
        origin = f"allocated at {escape_unprintable(group.site)}, step {block.step}"
        if group.region:
            origin += f", in {quote_string(group.region)}"
        return f"{quote_string(group.label)} ({', '.join(attributes)})", origin


class ListOptions(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(prog="stowage list", add_help=False)
        self.add_argument("--label", "-label", metavar="GLOB", default="*")
        self.add_argument("--site", "-site", metavar="GLOB", default="*")
        self.add_argument("--space", "-space", metavar="GLOB", default="*")
        self.add_argument("--limit", "-limit", metavar="COUNT", type=int, default=DEFAULT_LIMIT)

    def error(self, message: str) -> NoReturn:
        raise gdb.GdbError(f"{message}\n{self.format_usage().strip()}")


def matches_space(space: str, pattern: str) -> bool:
    """A `pattern` also matches child spaces and, if it has no device number, every device."""
    return any(fnmatch.fnmatchcase(f"{space}/", pattern + rest) for rest in ("/*", ":[0-9]*"))


class ListCommand(gdb.Command):
    """List Stowage's live blocks, by address.
Usage: stowage list [--label GLOB] [--site GLOB] [--space GLOB] [--limit COUNT]

A space includes its children, and `cuda` includes `cuda:0` and `cuda:1`.
The listing stops after 200 blocks; --limit 0 lists them all.
Blocks from an intercepted malloc are not listed. If a thread was stopped during an allocation or
release, its block and other blocks near it may be missing."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        self.dont_repeat()
        options = ListOptions().parse_args(gdb.string_to_argv(argument))
        if options.limit < 0:
            ListOptions().error("--limit must be 0 or more")

        def matches_filters(group: AllocationGroup) -> bool:
            return (
                (group.label == options.label or fnmatch.fnmatchcase(group.label, options.label))
                and fnmatch.fnmatchcase(group.site, options.site)
                and matches_space(group.space.lower(), options.space.lower())
            )

        heap = Heap()
        count = size = 0
        for block in heap.iterate_live_blocks(matches_filters):
            if count == options.limit > 0:
                gdb.write(
                    f"Stopped after {format_count(count, 'block')}. Choose with --label, --site or "
                    "--space, or raise --limit.\n"
                )
                return
            gdb.write(f"{block.data:#x} {' '.join(heap.describe_block(block))}\n")
            count += 1
            size += block.size
        gdb.write(f"{format_count(count, 'live block')}, {format_count(size, 'byte')}\n")


def is_address_value(value: gdb.Value) -> bool:
    """Returns True for a pointer or a number, but not for an lvalue narrower than a pointer, such as `counts[3]`."""
    kind = value.type.strip_typedefs()
    if kind.code == gdb.TYPE_CODE_INT:
        return value.address is None or kind.sizeof >= value.address.type.sizeof
    return bool(kind.code == gdb.TYPE_CODE_PTR)


def evaluate_address(expression: str) -> int:
    if not expression.strip():
        raise gdb.GdbError("Usage: stowage whatis ADDRESS")
    try:
        value = gdb.parse_and_eval(expression)
        if value.type.strip_typedefs().code in (gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF):
            value = value.referenced_value()
        if not is_address_value(value):
            value = value.address
        if value is None:
            raise gdb.GdbError(f"{expression} is not an address, and has none.")
        return int(value) % 2**64
    except gdb.error as error:
        raise gdb.GdbError(str(error)) from None


def locate_address(heap: Heap, address: int) -> Optional[Tuple[str, Block]]:
    """Returns the position of `address` relative to the most relevant block, and that block."""
    nearby = list(heap.iterate_nearby_blocks(address))
    live = [block for block in nearby if block.refs]
    for block in [*reversed(live), *reversed(nearby)]:
        offset = address - block.data
        if offset == 0:
            return "the start of", block
        if 0 < offset < block.size:
            return f"{format_count(offset, 'byte')} into", block
    for block in live:
        if not block.adopted and 0 < block.data - address <= heap.header_size:
            return f"{format_count(block.data - address, 'byte')} before", block
    for block in live:
        if not block.adopted and address > block.data:
            return f"{format_count(address - block.data - block.size, 'byte')} past the end of", block
    return None


class WhatisCommand(gdb.Command):
    """Show which of Stowage's blocks contains an address.
Usage: stowage whatis ADDRESS

ADDRESS is a pointer, a number, or an array or other object, whose address is then used. A 64-bit
integer counts as a number, so write `&ids[3]` for the address of such an element.

The result is the innermost live block that contains ADDRESS. If there is none, it is a released
block that contained ADDRESS, or a live block that ADDRESS is just before or after. The label of a
released block is known only until its memory or its record is reused."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        heap = Heap()
        address = evaluate_address(argument)
        found = locate_address(heap, address)
        if not found:
            is_tracked = any(heap.iterate_spans(address, address))
            description = "in Stowage's memory, but in no block" if is_tracked else "not Stowage's"
            gdb.write(f"{address:#x} is {description}\n")
        elif not heap.has_valid_group(found[1]):
            gdb.write(f"{address:#x} is {found[0]} a released block\n")
        else:
            summary, origin = heap.describe_block(found[1])
            gdb.write(f"{address:#x} is {found[0]} {summary}\n  at {found[1].data:#x}, {origin}\n")


class StowageCommand(gdb.Command):
    """Inspect Stowage's blocks, in a live process or a core file."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        raise gdb.GdbError("Use `stowage list` or `stowage whatis ADDRESS`. See `help stowage`.")


StowageCommand("stowage", gdb.COMMAND_DATA, gdb.COMPLETE_NONE, True)
ListCommand("stowage list", gdb.COMMAND_DATA, gdb.COMPLETE_NONE)
WhatisCommand("stowage whatis", gdb.COMMAND_DATA, gdb.COMPLETE_EXPRESSION)

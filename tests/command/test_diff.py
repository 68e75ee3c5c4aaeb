import json
import os

from harness import MIB, CommandTestCase, main, select_fields
from synthetic import write_lines


def write_build(path, holders, *, resident=200 * MIB, ended=True, **header):
    """Writes a recording whose peak has `holders`, each (label, site, bytes, *callers). Nothing is live at the end."""
    lines = [{"type": "stowage", "version": 1, "kind": "recording", **header}]
    for id, (label, site, _, *callers) in enumerate(holders):
        places = [{"function": label, "site": site}] + [{"function": name, "site": f"{site}0"} for name in callers]
        lines += [
            {"type": "frame", "id": id, "address": f"solver+0x{id}", "executable": True, "places": places},
            {"type": "stack", "id": id, "frames": [id]},
            {"type": "series", "id": id, "space": "host", "label": label, "site": site, "stack": id},
        ]
    amounts = [[id, holder[2], 1] for id, holder in enumerate(holders)]
    peak_bytes = sum(holder[2] for holder in holders)
    lines += [
        {"type": "peak", "space": "host", "bytes": peak_bytes, "step": 0, "ms": 1, "holders": amounts},
        {"type": "churn", "allocated": amounts},
        {"type": "sample", "at": "exit", "step": 0, "ms": 2, "resident_bytes": resident, "live": []},
    ]
    write_lines(path, lines + [{"type": "end"}] * ended)


def make_unlabelled_holders(sizes_by_line):
    return [(f"a.c:{line}", f"a.c:{line}", size) for line, size in sizes_by_line.items()]


class Diff(CommandTestCase):
    def load_diff(self):
        return json.loads(self.run_stowage("diff", "--json", "a", "b").stdout)

    def test_peak_holders_match_by_label_and_caller_when_lines_move(self):
        write_build(
            "a", [("factor", "a.c:9", 10 * MIB, "solve"), ("factor", "a.c:9", MIB, "setup"), ("mesh", "a.c:3", 9)]
        )
        write_build(
            "b", [("factor", "a.c:14", 100 * MIB, "solve"), ("factor", "a.c:14", MIB, "setup"), ("mesh", "a.c:4", 9)]
        )
        (peak,) = self.load_diff()["peak"]
        self.assertEqual(select_fields(peak["holders"], "label", "site", "bytes"), [("factor", "a.c:14", 90 * MIB)])
        (caller,) = peak["holders"][0]["callers"]
        self.assertEqual((caller["stack"][1]["function"], caller["bytes"]), ("solve", 90 * MIB))
        self.assertRegex(self.run_stowage("diff", "a", "b").stdout, r'\+90.0 MiB +"factor".* a.c:14\n.* from solve\n')

    def test_unlabelled_sites_match_across_inserted_lines_and_sites(self):
        write_build("a", make_unlabelled_holders({10: 100, 11: 200, 12: 300, 13: 400}))
        write_build("b", make_unlabelled_holders({10: 7, 11: 100, 12: 250, 13: 300, 14: 400}))
        holders = self.load_diff()["peak"][0]["holders"]
        self.assertEqual(
            select_fields(holders, "label", "bytes_before", "bytes"), [("a.c:12", 200, 50), ("a.c:10", 0, 7)]
        )

    def test_sites_in_dumps_of_one_process_match_only_by_line(self):
        for path, site in ("a", "a.c:10"), ("b", "a.c:20"):
            block = {"type": "allocation", "space": "host", "label": site, "site": site, "size": 8}
            write_lines(path, [{"type": "stowage", "version": 1, "pid": 5}, block])
        self.assertCountEqual(
            select_fields(self.load_diff()["live"], "label", "bytes"), [("a.c:10", -8), ("a.c:20", 8)]
        )

    def test_gate_fails_only_above_size_or_percentage(self):
        write_build("a", [("factor", "a.c:9", 10 * MIB)])
        write_build("b", [("factor", "a.c:9", 11 * MIB)])
        for limit, status in ("1MiB", 0), ("1023KiB", 1), ("10%", 0), ("9.9%", 1), ("-1%", 2), ("%", 2), ("x", 2):
            self.run_stowage("diff", "--fail-on-increase", limit, "a", "b", status=status)
        self.run_stowage("diff", "--fail-on-increase", "0", "b", "a")

    def test_gate_checks_resident_peak_of_every_rank(self):
        for directory, increase in ("a", 0), ("b", 50 * MIB):
            os.mkdir(directory)
            for rank in 0, 1:
                write_build(f"{directory}/{rank}", [], resident=100 * MIB + rank * increase, rank=rank, ranks=2)
        self.assertEqual(self.load_diff()["resident"]["bytes"], 50 * MIB)
        self.assertIn("resident", self.run_stowage("diff", "--fail-on-increase", "10%", "a", "b", status=1).stderr)
        os.remove("b/1")
        self.assertIn("lack 1", self.run_stowage("diff", "--fail-on-increase", "10%", "a", "b", status=2).stderr)

    def test_gate_has_no_verdict_for_unfinished_run_without_increase(self):
        write_build("a", [("factor", "a.c:9", 10 * MIB)])
        for size, status in (MIB, 2), (20 * MIB, 1):
            write_build("b", [("factor", "a.c:9", size)], ended=False)
            self.run_stowage("diff", "--fail-on-increase", "10%", "a", "b", status=status)

    def test_gate_has_no_verdict_for_failed_run(self):
        write_build("a", [("factor", "a.c:9", 10 * MIB)])
        for exit_status, status in (0, 0), (1, 2):
            write_build("b", [])
            with open("b", "a") as recording:
                print(json.dumps({"type": "termination", "exit_status": exit_status}), file=recording)
            self.run_stowage("diff", "--fail-on-increase", "10%", "a", "b", status=status)

    def test_gate_has_no_verdict_for_different_rank_counts(self):
        os.mkdir("b")
        write_build("a", [])
        for rank in 0, 1:
            write_build(f"b/{rank}", [], rank=rank, ranks=2)
        self.assertIn(
            "numbers of ranks", self.run_stowage("diff", "--fail-on-increase", "5%", "a", "b", status=2).stderr
        )


main()

import os
import re
import socket
import subprocess

from harness import PROGRAM, RANK, CommandTestCase, build_environment, main


class ExitReport(CommandTestCase):
    def get_report(self, orphan_count, program=PROGRAM, **settings):
        return self.run_process(program, orphan_count, **{"STOWAGE_LEAKS": "on", **settings}).stderr

    def test_report_lists_every_orphan_and_five_reachable_entries(self):
        report = self.get_report(7)
        self.assertEqual(re.findall(r'"lost(\d)"', report), list("6543210"))
        self.assertRegex(
            report,
            r' still reachable: .*3600 bytes in 8 blocks\n(.*"held[3-7]".*\n){5}'
            r"  600 bytes in 3 blocks under other labels or sites\n to see every entry.*STOWAGE_LEAKS=all\n\Z",
        )

    def test_all_mode_lists_every_entry(self):
        report = self.get_report(30, STOWAGE_LEAKS="all")
        self.assertEqual((report.count('"lost'), report.count('"held'), "to see" in report), (30, 8, False))

    def test_requested_stacks_keep_reachable_entries_and_callers(self):
        report = self.get_report(0, STOWAGE_STACKS="held*")
        self.assertEqual(len(re.findall(r'"held\d".*\n +called from', report)), 8)

    def test_linked_interceptor_does_not_call_reachable_blocks_leaked(self):
        program = os.environ.get("STOW_TEST_PROGRAM_ALL") or self.skipTest("needs stowage::all")
        report = self.get_report(0, program)
        self.assertRegex(report, r"\Astowage: no orphans; still reachable: .* in 8 blocks\n(.*\n){7}\Z")
        self.assertRegex(self.get_report(1, program), r"\Astowage: orphaned 100 bytes in 1 block\n")
        self.assertIn("stowage: leaked", self.get_report(0, program, status=9, STOWAGE_LEAK_EXIT_CODE="9"))

    def test_report_names_rank_in_single_write(self):
        reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with reader, writer:
            subprocess.run([PROGRAM, "20"], env=build_environment(STOWAGE_LEAKS="on", **{RANK: "3"}), stderr=writer)
            self.assertRegex(reader.recv(1 << 20).decode(), r"(?s)\Astowage: rank 3: leaked .*STOWAGE_LEAKS=all\n\Z")


main()

"""Installed programs must give the same output and exit status under `stowage run` as without it.

A test is skipped if its program is not installed. Servers listen only on Unix sockets in the test's directory.
"""

import ctypes.util
from pathlib import Path

from comparison import ComparisonTestCase
from harness import find_program, run_tests

HELLO_C = """
    #include <stdio.h>
    int main(void) { printf("answer %d\\n", 6 * 7); }
"""


class Programs(ComparisonTestCase):
    # Interpreters

    def test_python_threads_fork_and_vfork(self):
        source = """
            import concurrent.futures, ctypes, multiprocessing, subprocess, zlib
            def compress_range(count):
                return len(zlib.decompress(zlib.compress(bytes(range(256)) * count)))
            with multiprocessing.get_context("fork").Pool(2) as pool:
                print(sum(pool.map(compress_range, range(50))))
            with concurrent.futures.ThreadPoolExecutor(3) as pool:
                print(*pool.map(lambda word: subprocess.check_output(["echo", word], text=True).strip(), "abc"))
            print(ctypes.CDLL("libm.so.6").ilogb(ctypes.c_double(1024)))
            raise SystemExit(3)
        """
        self.assert_compatible("python3", "main.py", files={"main.py": source}, status=3, expected="313600\na b c\n10")

    def test_perl_threads_and_fork(self):
        source = """
            use threads;
            sub fill_hash { my %rows = map { $_ => "x" x $_ } 1 .. 2000; scalar keys %rows }
            my @threads = map { threads->create("fill_hash") } 1 .. 3;
            print join(" ", map { $_->join } @threads), "\\n";
            exit 5 unless fork;
            wait;
            print $? >> 8, " ", `echo child`;
        """
        self.assert_compatible("perl", "main.pl", files={"main.pl": source}, expected="2000 2000 2000\n5 child")

    def test_ruby_fibers_and_fork(self):
        source = """
            fibers = Array.new(50) { |i| Fiber.new { loop { Fiber.yield(("x" * 1000 * i).size) } } }
            puts 4.times.sum { GC.start; fibers.sum(&:resume) }
            $stdout.flush
            Process.wait(fork { exit 5 })
            puts $?.exitstatus, Thread.new { `echo child` }.value
        """
        self.assert_compatible("ruby", "main.rb", files={"main.rb": source}, expected="4900000\n5\nchild")

    def test_tcl_coroutines_and_exec(self):
        source = """
            coroutine next apply {{} { for {set i 0} 1 {incr i} { yield [string repeat x $i] } }}
            for {set i 0} {$i < 2000} {incr i} { incr total [string length [next]] }
            puts "$total [exec echo child]"
        """
        self.assert_compatible("tclsh", "main.tcl", files={"main.tcl": source}, expected="2001000 child")

    def test_lua_realloc_and_longjmp(self):
        source = """
            local rows = {}
            for i = 1, 5000 do rows[i] = select(2, pcall(error, ("x"):rep(i % 100))) end
            print(#table.concat(rows))
        """
        self.assert_compatible("lua5.4", "-e", source, expected="247500")

    def test_luajit_mmap_allocator(self):
        source = """
            local ffi = require "ffi"
            ffi.cdef "void *malloc(size_t); void free(void *);"
            local rows = {}
            for i = 1, 20000 do ffi.C.free(ffi.C.malloc(i)); rows[i] = {i} end
            print(#rows)
        """
        self.assert_compatible("luajit", "-e", source, expected="20000")

    def test_guile_conservative_collector(self):
        # With `apply`, a thread's VM stack grows during the other's collection, and Guile alone sometimes crashes.
        source = """
            (use-modules (ice-9 threads) (srfi srfi-1))
            (define (sum-range) (let ((numbers (iota 20000))) (gc) (fold + 0 numbers)))
            (display (map join-thread (list (call-with-new-thread sum-range) (call-with-new-thread sum-range))))
        """
        self.assert_compatible("guile-3.0", "-c", source, expected="(199990000 199990000)")

    def test_node_workers(self):
        source = """
            const {Worker} = require("worker_threads");
            const code = "require('worker_threads').parentPort.postMessage(Buffer.alloc(1 << 22).length)";
            new Worker(code, {eval: true}).on("message", length => {
                console.log(String(length), require("child_process").execSync("echo child").toString());
            });
        """
        self.assert_compatible("node", "main.js", files={"main.js": source}, expected="4194304 child")

    def test_php_deep_bound_extensions_and_fibers(self):
        # PHP opens each extension with RTLD_DEEPBIND.
        source = """
            $fiber = new Fiber(fn() => Fiber::suspend(iconv("UTF-8", "UTF-16LE", str_repeat("x", 50000))));
            echo strlen($fiber->start());
        """
        self.assert_compatible("php", "-r", source, expected="100000")

    def test_gawk_arrays_and_pipes(self):
        source = 'BEGIN { for (i = 0; i < 20000; i++) row[i % 977] = row[i % 977] i; print length(row) | "cat" }'
        self.assert_compatible("gawk", source, expected="977")

    def test_bash_subshells_and_traps(self):
        source = "trap 'echo trapped' USR1; kill -USR1 $$; cat <(echo $(echo nested)); exit 7"
        self.assert_compatible("bash", "-c", source, status=7, expected="trapped\nnested")

    def test_zsh_modules(self):
        source = "zmodload zsh/mathfunc; print $((int(sqrt(1764)))) $(print nested); zmodload -u zsh/mathfunc"
        self.assert_compatible("zsh", "-fc", source, expected="42 nested")

    def test_java_threads_and_segv_handler(self):
        # The JVM detects the stack overflow with its SIGSEGV handler.
        source = """
            public class Main {
                static int recurse(int depth) { return recurse(depth + 1) + 1; }
                public static void main(String[] arguments) throws Exception {
                    Thread thread = new Thread(() -> {
                        try { recurse(0); } catch (StackOverflowError error) { System.out.println("overflow"); }
                    });
                    thread.start();
                    thread.join();
                    System.gc();
                    System.out.println(new ProcessBuilder("false").start().waitFor());
                }
            }
        """
        options = ("-Xmx64m", "-XX:-UsePerfData", "-XX:TieredStopAtLevel=1")
        self.assert_compatible(
            "java", *options, "Main.java", files={"Main.java": source}, requires=["javac"], expected="overflow\n1"
        )

    # Compilers and build tools. The GCC driver, make and ninja start their children with vfork or posix_spawn.

    def test_gcc_link_time_optimization(self):
        script = "gcc -O2 -flto main.c -o main; ./main"
        self.assert_script_compatible(
            script, files={"main.c": HELLO_C}, requires=["gcc"], tracked=["cc1", "lto1", "ld"], expected="answer 42"
        )

    def test_gfortran(self):
        source = """
            integer, allocatable :: values(:)
            values = [(i, i = 1, 100)]
            print '(i0)', sum(values)
            end
        """
        script = "gfortran main.f90 -o main; ./main"
        self.assert_script_compatible(
            script, files={"main.f90": source}, requires=["gfortran"], tracked=["f951", "main"], expected="5050"
        )

    def test_clang(self):
        command = ("clang-22", "-O2", "-S", "-o", "-", "main.c")
        self.assert_compatible(*command, files={"main.c": HELLO_C}, expected="answer %d")

    def test_rustc_static_jemalloc(self):
        # rustup's compiler has its own malloc, so it runs untracked; STOWAGE_SUPPRESS accepts that coverage gap.
        compiler = Path(self.run_command(find_program("rustc"), "--print", "sysroot").stdout.strip(), "bin/rustc")
        source = 'fn main() { println!("{}", "x".repeat(5000).len()); }'
        self.assert_script_compatible(
            '"$RUSTC" main.rs; ./main',
            files={"main.rs": source},
            environment={"RUSTC": str(compiler), "STOWAGE_SUPPRESS": "rustc"},
            requires=[compiler, "cc"],
            tracked=["main"],
            expected="5000",
        )

    def test_make_parallel_jobs(self):
        makefile = "all: a b c\n\t@cat $^\na b c:\n\t@echo $@ >$@\n"
        self.assert_compatible(
            "make", "-j3", files={"Makefile": makefile}, environment={"MAKEFLAGS": "-s"}, expected="a\nb\nc"
        )

    def test_ninja_failed_command(self):
        manifest = "rule fail\n  command = echo failing; false\nbuild output: fail\n"
        self.assert_compatible("ninja", files={"build.ninja": manifest}, status=1, expected="\nfailing\n")

    # Servers and daemons

    def test_redis_jemalloc_and_background_save(self):
        script = """
            redis-server --port 0 --unixsocket socket --save '' >log &
            until redis-cli -s socket ping >/dev/null 2>&1; do sleep 0.1; done
            redis-cli -s socket eval 'for i = 1, 5000 do redis.call("set", i, i) end return redis.call("dbsize")' 0
            redis-cli -s socket bgsave
            until test -f dump.rdb; do sleep 0.1; done
            redis-cli -s socket shutdown nosave
            wait $!
        """
        self.assert_script_compatible(
            script, requires=["redis-server", "redis-cli"], tracked=["redis-server"], expected="5000\nBackground"
        )

    def test_memcached_slab_allocator(self):
        client = """
            use IO::Socket::UNIX;
            my $server;
            select(undef, undef, undef, 0.1) until $server = IO::Socket::UNIX->new("socket");
            print $server "set key 0 0 5\\r\\nvalue\\r\\nget key\\r\\nquit\\r\\n";
            print <$server>;
        """
        script = 'memcached -u "$(id -un)" -s socket & perl client.pl; kill $!; wait $!'
        self.assert_script_compatible(
            script, files={"client.pl": client}, requires=["memcached", "perl"], tracked=["memcached"], expected="value"
        )

    def test_ssh_agent_setgid_daemon(self):
        # Debian's ssh-agent is setgid, so only its clients are tracked.
        script = """
            ssh-keygen -q -t ed25519 -N '' -C test-key -f key
            eval "$(ssh-agent -s -a socket)" >/dev/null
            ssh-add -q key
            ssh-add -l | cut -d ' ' -f 3
            ssh-agent -s -k >/dev/null
        """
        self.assert_script_compatible(script, requires=["ssh-agent"], tracked=["ssh-add"], expected="test-key")

    def test_tmux_daemon(self):
        script = """
            tmux -S socket -f /dev/null new-session -d 'echo in pane; tmux -S socket wait-for -S printed; cat'
            tmux -S socket wait-for printed
            until tmux -S socket capture-pane -p | grep pane; do sleep 0.1; done
            tmux -S socket kill-server
        """
        self.assert_script_compatible(script, requires=["tmux"], tracked=["tmux"], expected="in pane")

    def test_dbus_daemon(self):
        configuration = """
            <busconfig>
              <listen>unix:path=socket</listen>
              <policy context="default"><allow send_destination="*"/><allow receive_sender="*"/></policy>
            </busconfig>
        """
        script = """
            pid=$(dbus-daemon --config-file=bus.conf --fork --print-pid)
            dbus-send --bus=unix:path=socket --print-reply=literal --dest=org.freedesktop.DBus / \\
                org.freedesktop.DBus.ListNames
            kill $pid
        """
        self.assert_script_compatible(
            script,
            files={"bus.conf": configuration},
            requires=["dbus-daemon", "dbus-send"],
            tracked=["dbus-daemon", "dbus-send"],
            expected="org.freedesktop.DBus",
        )

    # Other tools

    def test_jq_with_preloaded_tcmalloc(self):
        library = ctypes.util.find_library("tcmalloc_minimal")
        if not library:
            self.skipTest("tcmalloc is not installed")
        query = "[range(20000) | {key: tostring, value: .}] | from_entries | length"
        self.assert_compatible("jq", "-n", query, environment={"LD_PRELOAD": library}, expected="20000")

    def test_git_threaded_repack(self):
        script = """
            git -c init.defaultBranch=main init -q
            seq 20000 >numbers
            git add numbers
            git -c user.name=test -c user.email=test@example.invalid commit -qm 'Add numbers'
            git repack -adq --threads=2
            git grep -c 7 HEAD
        """
        self.assert_script_compatible(script, requires=["git"], tracked=["git"], expected="HEAD:numbers:6878")

    def test_sqlite_index(self):
        query = """
            create table numbers as select value, hex(value) as digits from generate_series(1, 20000);
            create index by_digits on numbers(digits);
            select sum(value), count(distinct digits) from numbers;
        """
        self.assert_compatible("sqlite3", "test.db", query, expected="200010000|20000")

    def test_xz_and_sort_threads(self):
        script = "seq 200000 | xz -1 -T2 --block-size=256KiB | xz -d | sort -rn --parallel=2 | sed -n 1p"
        self.assert_script_compatible(script, requires=["xz"], tracked=["xz", "sort"], expected="200000")

    def test_vim_substitution(self):
        command = ("vim", "-es", "-u", "NONE", "-i", "NONE", "-c", "%s/9/nine/g", "-c", "%print", "-c", "q!", "numbers")
        self.assert_compatible(*command, files={"numbers": "1999\n" * 2000}, expected="1nineninenine\n" * 2000)

    def test_gdb_traces_child(self):
        script = """
            gdb -nx -batch -iex 'set debuginfod enabled off' -ex run -ex 'print $_exitcode' --args sh -c 'exit 9' >log
            tail -n 1 log
        """
        self.assert_script_compatible(script, requires=["gdb"], tracked=["gdb"], expected="$1 = 9")


if __name__ == "__main__":
    run_tests()

"""No restore pulls a file from under a process."""

import re

import pytest

from sandbank import errors
from support import wait_until
from support.cli import Cli
from support.data import sh
from support.history import state

pytestmark = pytest.mark.without_root("subordinate", "single")

HOLDER = """
import ctypes, fcntl, os, sys, threading
libc = ctypes.CDLL(None)
def serve():
    os.write(1, b"%d\\n" % os.getpid())
    for line in sys.stdin:
        exec(line)
        os.write(1, b"done\\n")
def in_thread(script, unshare=0):
    def run():
        assert libc.unshare(unshare) == 0
        exec(script, globals())
        serve()
    threading.Thread(target=run).start()
    libc.pthread_exit(None)
def mapped(path, protection, flags):
    descriptor = os.open(path, os.O_RDWR)
    libc.mmap(None, ctypes.c_size_t(4), protection, flags, descriptor, ctypes.c_long(0))
    os.close(descriptor)
exec(sys.argv[1])
serve()
"""


class Holder:
    """A process that runs `script`, and then each line that it is given."""

    def __init__(self, box, script, wrapper=()):
        box.files.write("/tmp/holder.py", HOLDER)
        self.command = box.start([*wrapper, "python3", "-BS", "/tmp/holder.py", script], stdin=True)
        self.output = self.command.output()
        self.pid = int(next(self.output).text)

    def __call__(self, line):
        self.command.send(line + "\n")
        assert next(self.output).text == "done\n"


def refused(box, snapshot, **options):
    before = state(box, "/workspace")
    with pytest.raises(errors.Busy) as caught:
        box.restore(snapshot, **options)
    assert not caught.value.partial and state(box, "/workspace") == before
    return str(caught.value)


def query(box, statement):
    script = f"import sqlite3; db = sqlite3.connect('app.db'); print(*db.execute({statement!r}))"
    return box.run(["python3", "-Bc", script + "; db.commit()"]).stdout.strip()


def test_a_database_that_is_open_is_busy_and_loses_no_row(box):
    first = Holder(box, "import sqlite3; db = sqlite3.connect('app.db', isolation_level=None)")
    first("db.executescript('pragma journal_mode=wal; create table t(n)')")
    first("db.executemany('insert into t values (?)', zip(range(100)))")
    snapshot = box.snapshot()
    first("db.execute('delete from t where n < 50')")
    message = refused(box, snapshot)
    assert f"process {first.pid} (python3 " in message and "/workspace/app.db-wal" in message
    query(box, "insert into t select 0 from t as a, t as b limit 300")
    assert query(box, "select count(*) from t") == "(350,)"

    report = box.restore(snapshot, stop_processes=True)
    assert [process.pid for process in report.stopped] == [first.pid]
    assert first.command.wait().signal == 9
    assert query(box, "select count(*) from t") == "(100,)"
    box.restore(report.before)
    assert query(box, "select count(*) from t") == "(350,)"


FILE, FOLDER = "/workspace/d/file", "/workspace/d"
WAYS = {
    "read and write": ("f = open('d/file', 'r+')", f"{FILE} open for reading and writing"),
    "read and append": ("f = open('d/file', 'a+')", f"{FILE} open for reading and writing"),
    "mapping": ("mapped('d/file', 3, 1)", f"{FILE} mapped for writing"),
    "flock": ("f = open('d/file'); fcntl.flock(f, fcntl.LOCK_SH)", f"{FILE} locked"),
    "posix lock": ("f = open('d/file', 'a'); fcntl.lockf(f, fcntl.LOCK_EX)", f"{FILE} locked"),
    "folder lock": ("fcntl.flock(os.open('d', 0), fcntl.LOCK_EX)", f"{FOLDER} locked"),
    "working folder": ("os.chdir('d')", f"{FOLDER} as its working folder"),
    "thread's folder": ("in_thread('os.chdir(\"d\")', 0x200)", f"{FOLDER} as its working folder"),
    "thread's file": ('in_thread(\'f = open("d/file", "r+")\', 0x400)', f"{FILE} open"),
    "thread's mapping": ("in_thread('mapped(\"d/file\", 3, 1)')", f"{FILE} mapped"),
    "not dumpable": ("libc.prctl(4, 0); f = open('d/file', 'r+')", f"{FILE} open"),
}


@pytest.mark.parametrize("way", WAYS)
def test_what_a_process_depends_on_is_not_moved(box, way):
    script, words = WAYS[way]
    box.files.batch({"moved/file": "data", "other": "old"})
    snapshot = box.snapshot()
    sh(box, "mv moved d; echo new >other")
    holder, bystander = Holder(box, script), Holder(box, "f = open('d/file')")
    message = refused(box, snapshot)
    assert re.findall(r"process (\d+)", message) == [str(holder.pid)] and words in message
    assert box.restore(snapshot, ["other"]).changed == 1

    report = box.restore(snapshot, ["d", "moved"], stop_processes=True)
    assert [process.pid for process in report.stopped] == [holder.pid]
    assert holder.command.wait().signal == 9
    assert box.diff(snapshot, root="/workspace") == []
    bystander("assert f.read() == 'data'")


@pytest.mark.parametrize("way", ["read and write", "mapping", "flock"])
def test_a_file_that_a_fork_inherited_is_known_too(box, way):
    box.files.write("d/file", "old!")
    snapshot = box.snapshot()
    box.files.write("d/file", "new!")
    with box.fork() as fork:
        Holder(fork, WAYS[way][0])
        assert WAYS[way][1] in refused(fork, snapshot)


def test_a_process_that_loses_nothing_is_left_alone(box):
    box.files.batch({"d/file": "old!", "d/same": "same"})
    holder = Holder(box, "os.chdir('d'); same = open('same', 'r+'); fcntl.flock(same, 2)")
    snapshot = box.snapshot()
    sh(box, "echo new >d/file; chmod 700 d; touch d/added")
    holder("mapped('file', 3, 2); gone = open('gone', 'w+'); os.remove('gone')")
    report = box.restore(snapshot, stop_processes=True)
    assert (report.changed, report.stopped, report.in_use) == (3, [], [])
    holder("assert open('file').read() == 'old!'")


def test_a_file_is_known_under_another_name_in_a_nested_sandbox(server):
    with server.create(nested=True) as box:
        box.files.write("d/file", "old")
        snapshot = box.snapshot()
        box.files.write("d/file", "new")
        script = "os.system('mount --bind d /mnt'); f = open('/mnt/file', 'r+')"
        holder = Holder(box, script, ["unshare", "-Urmpf"])
        message = refused(box, snapshot)
        assert holder.pid == 1 and f"{FILE} open" in message
        [pid] = re.findall(r"process (\d+)", message)
        assert sh(box, f"cat /proc/{pid}/comm") == "python3\n"
        assert len(box.restore(snapshot, stop_processes=True).stopped) == 1
        holder.command.wait()


def test_a_paused_sandbox_is_busy_too_and_stays_paused(box):
    box.files.batch({"a": "old", "b": "old"})
    holder = Holder(box, "files = [open(name, 'r+') for name in 'ab']")
    snapshot = box.snapshot()
    box.files.batch({"a": "new", "b": "new"})
    holder("files = [open(name, 'r+') for name in 'ab']")
    box.pause()
    with pytest.raises(errors.Busy, match=f"process {holder.pid} "):
        box.restore(snapshot)
    assert len(box.restore(snapshot, ["a"], stop_processes=True).stopped) == 1
    assert box.restore(snapshot).stopped == [] and box.info().state == "paused"
    box.resume()
    assert holder.command.wait().signal == 9 and sh(box, "cat a b") == "oldold"


@pytest.mark.parametrize("mode", ["a", "a+"])
def test_a_log_is_restored_and_goes_on(box, mode):
    server = Holder(box, f"log = open('server.log', {mode!r}, 1); print('one', file=log)")
    result = box.run("touch unrelated", track=True)
    server("print('two', file=log)")
    sh(box, "chmod 600 server.log")
    report = box.restore(result.before, stop_processes=True)
    assert (report.stopped, report.in_use) == ([], []) and box.diff(result.before) == []
    server("print('three', file=log)")
    assert box.files.read("server.log") == "one\nthree\n"
    box.restore(report.before)
    server("print('four', file=log)")
    assert box.files.read("server.log") == "one\ntwo\nfour\n"


@pytest.mark.parametrize(("mode", "is_older"), [("a", False), ("w", False), ("w", True)])
def test_a_log_that_cannot_be_restored_stays_and_is_named(box, mode, is_older):
    server, snapshot = Holder(box, ""), box.snapshot()
    server(f"os.makedirs('logs/new'); log = open('logs/new/out', {mode!r}, 1)")
    snapshot = box.snapshot() if is_older else snapshot
    server("print('one', file=log); open('logs/new/other', 'x').close()")
    assert box.restore(snapshot).in_use == ["/workspace/logs/new/out"]
    server("print('two', file=log)")
    assert sh(box, "ls logs/new; cat logs/new/out") == "out\none\ntwo\n"


@pytest.mark.parametrize("mode", ["a", "w"])
def test_an_open_log_of_any_name_does_not_block_an_undo(box, mode):
    server = Holder(box, f"log = open('output.txt', {mode!r}, 1); print('one', file=log)")
    step = box.start("touch unrelated; read", stdin=True, track=True)
    server("print('two', file=log)")
    step.close_stdin()
    result = step.wait()
    server("print('three', file=log)")
    assert box.undo(result).kept == ["/workspace/output.txt"]
    server("print('four', file=log)")
    assert sh(box, "ls; cat output.txt").split() == ["output.txt", "one", "two", "three", "four"]


def test_a_merge_is_busy_as_a_restore_is(box):
    box.files.write("d/file", "old")
    holder = Holder(box, WAYS["flock"][0])
    with box.fork() as fork:
        fork.files.write("d/file", "new")
        with pytest.raises(errors.Busy, match=f"process {holder.pid} .* {FILE} locked"):
            box.merge(fork)
        assert box.files.read("d/file") == "old"
        assert [it.pid for it in box.merge(fork, stop_processes=True).stopped] == [holder.pid]
        assert box.files.read("d/file") == "new"


def test_a_log_whose_folder_must_become_a_file_is_busy(box):
    box.files.write("logs", "a file")
    snapshot = box.snapshot()
    Holder(box, "os.remove('logs'); os.mkdir('logs'); log = open('logs/out', 'a')")
    assert "/workspace/logs/out open for writing" in refused(box, snapshot)


def test_the_command_line_names_what_it_killed_and_left(server, box, tmp_path):
    cli, snapshot = Cli(server.env, tmp_path), box.snapshot()
    box.start("exec sleep 1000 >server.log")
    doomed = box.start("mkdir d; cd d; exec sleep 2000 >own.log")
    wait_until(lambda: box.run("pgrep -cx sleep").stdout == "2\n")
    assert (
        b"(sleep 2000) has /workspace/d as" in cli("restore", box.id, snapshot.id, status=1).stderr
    )
    _, killed, left = cli.text("restore", box.id, snapshot.id, "--stop-processes").splitlines()
    assert re.fullmatch(r"killed process \d+ \(sleep 2000\)", killed) and doomed.wait().signal == 9
    assert left.startswith("left /workspace/server.log ") and sh(box, "ls") == "server.log\n"

"""Runs in the emulated machine, as `checks.py NAME...`. Each uses the SDK as a user would."""

import os
import re
import sys
import tempfile
from pathlib import Path

from sandbank import Sandbox, Store, errors

MIB = 1 << 20


def sh(box, script):
    result = box.run(f"set -e\n{script}")
    assert result.exit_code == 0, f"{script}\n{result.stderr}"
    return result.stdout.strip()


def allocate(box, megabytes):
    return box.run(["dd", "if=/dev/zero", "of=/dev/null", f"bs={megabytes}M", "count=1"])


def free_bytes(box):
    return int(sh(box, "df --output=avail -B1 . | tail -1"))


def readme_example():
    example = re.search(r"```python\n(.*?)```", Path("/payload/README.md").read_text(), re.S)[1]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("my-project").mkdir()
        Path("my-project/page").write_text("as it was")
        rules = "fix:\n\techo broken >page; false\nupgrade:\n\ttouch new\n"
        rules += "test:\n\tcp page report.html\n"
        Path("my-project/Makefile").write_text(rules)
        names = {}
        exec(example, names)
        assert [change.path for change in names["result"].changes] == ["/workspace/project/page"]
        assert Path("report.html").read_text() == "as it was"
        os.chdir("/")


def limits():
    with Sandbox.create() as box:
        assert (box.info().processes, box.info().memory > 1024 * MIB) == (4096, True)
    with Sandbox.create(memory="64 MiB", processes=10, cpus=0.5) as box:
        assert allocate(box, 100).out_of_memory
        assert allocate(box, 20).exit_code == 0
        assert "fork" in box.run(["sh", "-c", "for _ in $(seq 12); do sleep 60 & done"]).stderr


def hard_links():
    with Sandbox.create() as box:
        sh(box, "mkdir d; echo 1 >d/a; ln d/a d/b; touch -d 2020-01-01 d")
        before = box.snapshot()
        with box.fork() as fork:
            assert fork.diff(before) == []
            assert sh(fork, "stat -c %y d") == sh(box, "stat -c %y d")
            assert sh(fork, "mv d e; echo 2 >>e/b; cat e/a") == "1\n2"
            with fork.fork() as second:
                assert sh(second, "echo 3 >>e/a; cat e/b") == "1\n2\n3"
        assert sh(box, "cat d/a") == "1"


def system_folders():
    """The machine's gunzip and uncompress are one file."""
    change = "echo '#x' >>/usr/bin/gunzip; rm /usr/bin/yes; mv /usr/share/perl5 /usr/share/p"
    look = "tail -1 /usr/bin/uncompress; test ! -e /usr/bin/yes; test -d /usr/share/p/Debconf"
    with Sandbox.create() as box:
        result = box.run(["sh", "-ec", change], user="root", track=True)
        assert result.exit_code == 0, result.stderr
        assert sh(box, look) == "#x"
        with box.fork() as fork:
            assert sh(fork, look) == "#x"
        box.restore(result.before)
        assert sh(box, "test -e /usr/bin/yes; tail -1 /usr/bin/uncompress") != "#x"


def large_writes():
    with Sandbox.create(disk="16 MiB") as box:
        before = free_bytes(box)
        with box.files.open("large", "wb") as writer:
            writer.write(bytes(9 * MIB))
            writer.flush()
            assert sh(box, "ls -A") == ""
        assert sh(box, "stat -c '%h %s' large; rm large") == f"1 {9 * MIB}"
        try:
            with box.files.open("endless", "wb") as writer:
                for _ in range(100):
                    writer.write(bytes(MIB))
                raise AssertionError("100 MiB were taken in under a limit of 16")
        except errors.NoSpace:
            pass
        assert "staging" not in sh(box, "ls -A / .")
        assert free_bytes(box) > before - MIB


def shares_a_container():
    """In a container of 512 MiB."""
    with Sandbox.create() as neighbour, Sandbox.create(memory="2 GiB") as greedy:
        assert neighbour.info().memory == 256 * MIB
        bystander = neighbour.start("cat", stdin=True)
        assert allocate(greedy, 700).out_of_memory
        assert allocate(neighbour, 300).out_of_memory
        bystander.close_stdin()
        assert bystander.wait().exit_code == 0


def leave_a_sandbox():
    box = Sandbox.create(name="left")
    box.files.write("file", "kept")
    box.snapshot("left")
    box.start("exec sleep 3000")


def it_still_runs():
    sh(Sandbox.connect("left"), "pgrep -x sleep")


def its_snapshot_is_whole():
    box = Sandbox.connect("left")
    assert Store().verify().ok
    box.restore("left")
    assert sh(box, "cat file") == "kept"
    box.delete()


ROWS = "sqlite3 rows.db 'select count(*) from t; pragma integrity_check'"


def commit_work():
    for name, options in [("plain", {}), ("limited", {"disk": "64 MiB"})]:
        box = Sandbox.create(name=name, **options)
        sh(box, "git init -q && git config core.fsync all && date >f && git add f")
        sh(box, "git -c user.name=a -c user.email=a@b commit -qm first && sync .git/* .git")
        sh(box, "sqlite3 rows.db 'create table t(x)'")
        sh(box, "yes 'insert into t values (randomblob(500));' | head -40 | sqlite3 rows.db")
        box.files.write("synced", "first")
        box.files.write("synced", "second", sync=True)
        box.files.write("new", "whole")
    Sandbox.create(name="volatile", durable=False).files.write("file", "text")
    box.files.write("last", "", sync=True)


def the_work_is_there():
    for box in map(Sandbox.connect, ["plain", "limited"]):
        assert sh(box, ROWS) == "40\nok"
        assert sh(box, "git fsck 2>&1; git rev-list --count HEAD") == "1"
        assert sh(box, "cat synced; cat new || echo whole") == "secondwhole"
    assert "not durable" in Sandbox.connect("volatile").info().warnings[0]


for name in sys.argv[1:]:
    globals()[name]()

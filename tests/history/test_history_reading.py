"""Changes as people read them: summaries, two sandboxes, and patches."""

import json
import subprocess

import pytest

from sandbank import AsyncSandbox, NoiseKind, errors
from support.cli import Cli
from support.data import sh
from support.history import kinds

NOISE = """
git add -A; mkdir -p build a/__pycache__ b/__pycache__; touch {a,b}/__pycache__/m.pyc {a,b}/m.o
seq -f build/%%.0f %d | xargs touch; touch /tmp/{1..9} out.log; echo new >src/main.c
"""
SANDBOXES = "/api/v1/sandboxes"
SOURCE = "changed  /workspace/src/main.c"


@pytest.fixture
def cli(server, tmp_path):
    return Cli(server.env, tmp_path)


@pytest.fixture
def project(box):
    box.files.batch({".gitignore": "build/\n*.o\n", "src/main.c": "old\n", "a/a": "", "b/b": ""})
    sh(box, "git init -q")
    return box


def test_noise_never_crowds_out_an_edit(project, cli, server, size):
    count = size(1000, 100_001)
    result = project.run(NOISE % count, track=True, timeout=600)
    sides = result.before.id, result.after.id
    first, log, git, *folded = cli.text("diff", *sides).splitlines()
    assert (first, log) == (SOURCE, "added    /workspace/out.log")
    assert git.startswith("git      /workspace/.git/ (")
    assert folded == [
        "caches   /workspace/a/__pycache__/, /workspace/b/__pycache__/ (4 paths)",
        "temp     /tmp/ (9 paths)",
        f"ignored  /workspace/a/m.o, /workspace/b/m.o, /workspace/build/ ({count + 3} paths)",
    ]
    assert len(cli.text("diff", "--all", *sides).splitlines()) == len(result.changes) > count
    assert len(cli.text("diff", "--root", "build", *sides).splitlines()) == count + 1

    assert [change.path for change in result.changes if not change.noise] == [SOURCE[9:]]
    assert result.changes[-1].path == SOURCE[9:] and result.changes[0].noise.kind == "temporary"
    assert str(result.changes).startswith("[Change(path='/workspace/src/main.c'")
    assert f"<{NoiseKind.IGNORED}: {count + 3} in " in repr(result) and len(repr(result)) < 1000

    lines = server.call("GET", "/api/v1/diff?from={}&to={}&brief=true".format(*sides)).body
    *listed, _ = map(json.loads, lines.splitlines())
    assert listed[0]["change"]["path"] == SOURCE[9:] and len(listed) == len(result.changes)
    assert project.patch(*sides).count("git's own") == 1

    step = project.log()[-1]
    assert str(step.changes).startswith("[Change(path='/workspace/src/main.c'")
    logged = cli.text("log", project.id, "--changes", "-n1").splitlines()[2:8]
    assert [line.split()[0] for line in logged] == [
        "changed",
        "added",
        "git",
        "caches",
        "temp",
        "ignored",
    ]
    [step] = json.loads(
        server.call("GET", f"{SANDBOXES}/{project.id}/log?limit=1&max_changes=6").body
    )
    noise = [change.get("noise", {}).get("kind", "source") for change in step["changes"]]
    assert sorted(noise) == sorted(["source", *NoiseKind])


def test_the_summary_of_a_command_is_folded(project, cli):
    done = cli("exec", "--track", project.id, "--", "bash", "-c", NOISE % 30)
    lines = [line.strip() for line in done.stderr.decode().splitlines()]
    assert lines[1] == SOURCE
    assert [line.split()[0] for line in lines[2:-1]] == [
        "added",
        "git",
        "caches",
        "temp",
        "ignored",
    ]


def test_work_in_a_temporary_folder_is_not_noise_to_its_run(cli, tmp_path):
    done = cli("run", "--copy", ".:/tmp/project", "touch", *"abcdefg")
    assert done.stderr.count(b"added    /tmp/project/") == 7


async def test_a_sandbox_serves_wherever_a_snapshot_is_compared(server, box, async_box, cli):
    box.files.write("both", "one\n")
    start = box.snapshot()
    with box.fork(name=f"fork-of-{box.id}") as fork:
        sh(box, "touch ours")
        sh(fork, "touch theirs; echo two >both")
        expected = {"both": "modified", "ours": "removed", "theirs": "added"}
        expected = {f"/workspace/{name}": kind for name, kind in expected.items()}
        async_fork = await AsyncSandbox.connect(fork.id, **server.access)
        for changes in [
            fork.diff(box),
            fork.diff(box.id),
            box.diff(box, fork),
            box.store.diff(box, fork.id),
            await async_fork.diff(async_box),
        ]:
            assert kinds(changes) == expected
        listed = cli.json("diff", box.id, f"fork-of-{box.id}")
        assert {change["path"]: change["kind"] for change in listed} == expected
        assert kinds(fork.diff(box, start)) == {"/workspace/ours": "removed"}
        assert "-one\n+two\n" in fork.patch(box) == box.store.patch(box, fork)
        assert "-two\n+one\n" in cli.text("diff", fork.id, box.id, "--patch")
    with pytest.raises(errors.SandboxGone):
        box.diff(fork)


def test_git_applies_binaries_both_ways(box, tmp_path, chance):
    sizes = [1, 2, 3, 4, 38, 39, 40, 41, 42, 100_000]
    old = {f"edited {size}": b"\0" + chance.randbytes(size) for size in sizes}
    new = {name: b"\0" + chance.randbytes(len(data)) for name, data in old.items()}
    old |= {"gone": b"\0", "emptied": b"\0", "was text": b"text\n", "is text": b"\0"}
    new |= {"new/é": b"\0" * 9999, "emptied": b"", "was text": b"\0", "is text": b"text\n"}
    box.files.batch(old)
    box.files.download(".", tmp_path / "copy")
    before = box.snapshot()
    box.files.batch(new | {"__pycache__/m.pyc": b"\0"})
    sh(box, "rm gone; chmod +x 'edited 1'")
    patch = box.patch(before)
    assert "# not in this patch: __pycache__/m.pyc (a binary cache)" in patch
    for options, wanted in [([], new), (["-R"], old)]:
        command = ["git", "apply", *options]
        subprocess.run(command, input=patch, text=True, cwd=tmp_path / "copy", check=True)
        files = filter(lambda path: path.is_file(), (tmp_path / "copy").rglob("*"))
        assert {str(it.relative_to(tmp_path / "copy")): it.read_bytes() for it in files} == wanted
        assert bool((tmp_path / "copy/edited 1").stat().st_mode & 0o100) == (wanted is new)


def test_a_patch_starts_where_the_work_was(sbx, native, cli):
    box = native(sbx)
    before = box.snapshot()
    sbx.commands.run("mkdir src; echo hello >src/a.txt")
    patch = box.patch(before)
    assert patch.startswith("# paths start at /home/user\ndiff --git a/src/a.txt b/src/a.txt\n")
    assert cli.text("diff", before.id, "--patch") == patch.strip()
    assert "a.txt" not in box.patch(before, root="/workspace")


def test_a_home_does_not_pass_for_the_project(project):
    result = project.run("echo junk >~/left-behind", track=True)
    assert project.patch(result.before) == "# changes outside /workspace: 1\n"

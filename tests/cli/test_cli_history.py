"""Snapshots, diffs, restores and forks through the `sandbank` command, and what `run` tracks."""

import io
import json
import os
import pty
import random
import re
import subprocess
import tarfile

import pytest

from support import PATIENCE
from support.cli import Cli

NASTY = "a\x1b]0;title\x07\nb"


@pytest.fixture
def cli(server, tmp_path):
    return Cli(server.env, tmp_path)


@pytest.fixture
def sh(cli, box):
    return lambda script: cli.text("exec", box.id, "--", "sh", "-ec", script)


def changes(listed):
    return {change["path"].removeprefix("/workspace/"): change["kind"] for change in listed}


def test_snapshots_are_taken_listed_and_removed(cli, box, sh):
    sh("touch kept left.log; python3 -c \"import socket; socket.socket(1).bind('plug')\"")
    taken = cli("snapshot", box.id, "--name", box.id + "-first", "--exclude", "*.log")
    snapshot = taken.stdout.decode().strip()
    assert b"/workspace/plug" in taken.stderr
    assert b"skipped 1 by --exclude" in taken.stderr
    assert [file["name"] for file in cli.json("ls", f"{box.id}-first:")] == ["kept"]
    cli("exec", box.id, "--track", "--", "true")
    assert [each["id"] for each in cli.json("snapshot", "--list", box.id)] == [snapshot]
    assert len(cli.json("snapshot", "--list", "--all", box.id)) > 1
    assert re.search(rf"{snapshot} .* {box.id}-first", cli.text("snapshot", "--list"))
    assert b"absent" in cli("snapshot", "--rm", "absent", snapshot, status=1).stderr
    assert cli.json("snapshot", "--list", box.id) == []


def test_diff_compares_with_now_or_another_snapshot(cli, box, sh):
    sh("echo one > edited; touch removed same")
    first = cli.text("snapshot", box.id)
    sh("echo two > edited; rm removed; mkdir added")
    expected = {"added": "added", "edited": "modified", "removed": "removed"}
    assert changes(cli.json("diff", first)) == changes(cli.json("diff", first, box.id)) == expected
    second = cli.text("snapshot", box.id)
    sh("touch later")
    assert cli.text("diff", first, second).splitlines() == [
        "added    /workspace/added/",
        "changed  /workspace/edited",
        "removed  /workspace/removed",
    ]
    assert cli.json("diff", first, "--root", "/etc") == []
    assert "-one\n+two\n" in cli.text("diff", first, second, "--patch")
    assert b"is a sandbox" in cli("diff", box.id, status=1).stderr
    assert b"no sandbox or snapshot absent" in cli("diff", first, "absent", status=1).stderr


def test_restore_says_how_to_undo_it(cli, box, sh):
    sh("echo good | tee a b")
    snapshot = cli.text("snapshot", box.id)
    sh("echo bad | tee a b")
    assert cli.json("restore", box.id, snapshot, "a")["changed"] == 1
    assert sh("cat a b") == "good\nbad"
    undo = cli.text("restore", box.id, snapshot).partition("to undo: sandbank ")[2]
    assert sh("cat a b") == "good\ngood"
    cli(*undo.split())
    assert sh("cat a b") == "good\nbad"
    assert b"absent" in cli("restore", box.id, snapshot, "absent", status=1).stderr


def test_the_log_spells_out_an_argument_that_is_not_text(cli, box):
    cli("exec", box.id, "--", "touch", "caf\udce9 au lait")
    assert r"touch 'caf\xe9 au lait'" in cli.text("log", box.id)


def test_the_log_has_commands_snapshots_and_restores(cli, box):
    done = cli("exec", box.id, "--track", "--", "sh", "-c", "touch made; exit 3", status=3)
    assert b"added    /workspace/made" in done.stderr
    snapshot = cli.text("snapshot", box.id)
    cli("restore", box.id, snapshot, "made")
    command, *_, restore = cli.json("log", box.id)
    before, after = (command["command"]["tracking"][when]["id"] for when in ["before", "after"])
    assert restore["kind"] == "restore"
    log = cli.text("log", box.id)
    assert re.search(rf"command +{before} +{after} +sh -c 'touch made; exit 3' \(exited 3\)", log)
    assert re.search(rf"snapshot +- +{snapshot}", log)
    assert re.search(rf"restore +{restore['before']} .*made from {snapshot}", log)


def test_new_sandboxes_start_from_a_sandbox_or_a_snapshot(cli, box, sh):
    sh("echo then > file")
    snapshot = cli.text("snapshot", box.id)
    sh("echo now > file")
    made = [
        cli.text("fork", box.id),
        cli.json("fork", box.id, "--snapshot", snapshot, "--metadata", "a=b")["id"],
        cli.text("create", "--snapshot", snapshot),
    ]
    assert [cli.text("cp", f"{each}:file", "-") for each in made] == ["now", "then", "then"]
    cli("rm", *made)
    assert cli.text("run", "--snapshot", snapshot, "cat", "file") == "then"
    assert b"absent" in cli("run", "--snapshot", "absent", "true", status=125).stderr


@pytest.mark.parametrize(("action", "state"), [("pause", "paused"), ("stop", "stopped")])
def test_a_sandbox_rests_until_it_is_resumed(cli, box, sh, action, state):
    sh("echo kept > file")
    cli(action, box.id)
    assert re.search(rf"{box.id} +{state}", cli.text("ls"))
    assert b"sandbank resume" in cli("exec", box.id, "true", status=125).stderr
    assert cli.text("cp", f"{box.id}:file", "-") == "kept"
    cli("resume", box.id)
    assert sh("cat file") == "kept"


def test_a_snapshot_is_read_after_its_sandbox_is_gone(cli, tmp_path):
    sandbox = cli.text("create")
    cli("exec", sandbox, "sh", "-c", "mkdir d; echo hello > d/f; chmod 750 d/f; ln -s f d/link")
    snapshot = cli.text("snapshot", sandbox)
    cli("rm", sandbox)
    assert "link -> f" in cli.text("ls", f"{snapshot}:d")
    assert cli.text("cp", f"{snapshot}:d/f", "-") == "hello"
    cli("cp", f"{snapshot}:d/f", ".")
    cli("cp", f"{snapshot}:d", "copy")
    cli("cp", "--tar", f"{snapshot}:d", "d.tar")
    assert (tmp_path / "f").read_text() == (tmp_path / "copy/link").read_text() == "hello\n"
    assert (tmp_path / "f").stat().st_mode & 0o777 == 0o750
    with tarfile.open(tmp_path / "d.tar") as archive:
        assert {"f", "link"} <= set(map(os.path.normpath, archive.getnames()))
    assert b"never changes" in cli("cp", "f", f"{snapshot}:f", status=1).stderr
    assert b"user" in cli("ls", "--user", "root", f"{snapshot}:d", status=1).stderr


def test_export_and_import_move_a_snapshot(cli, box, sh, start_server, tmp_path):
    sh("echo moved > file")
    snapshot = cli.text("snapshot", box.id, "--name", "traveller")
    cli("export", snapshot, "it.tar.gz")
    assert (tmp_path / "it.tar.gz").read_bytes().startswith(b"\x1f\x8b")
    other = Cli(start_server().env, tmp_path)
    assert other.json("import", "it.tar.gz")["name"] == "traveller"
    piped = other.text("import", "-", "--name", "piped", input=cli("export", snapshot).stdout)
    assert other.json("diff", "traveller", piped) == []
    assert other.text("run", "--snapshot", "piped", "cat", "file") == "moved"
    plain = cli("export", snapshot, "-", "--path", "/workspace").stdout
    with tarfile.open(fileobj=io.BytesIO(plain)) as archive:
        assert "file" in map(os.path.normpath, archive.getnames())
    other("import", "-", input=plain[:700], status=1)
    assert len(other.json("snapshot", "--list")) == 2


def test_gc_frees_and_verify_finds_damage(start_server, tmp_path):
    store = tmp_path / "store"
    cli = Cli(start_server(config=f'store = "{store.as_uri()}"').env, tmp_path)
    snapshots = []
    for seed in range(2):
        sandbox = cli.text("create", "--track=false")
        cli("cp", "-", f"{sandbox}:data", input=random.Random(seed).randbytes(3_000_000))
        snapshots.append(cli.text("snapshot", sandbox))
        cli("rm", sandbox)
    cli("snapshot", "--rm", snapshots[0])
    assert cli.json("gc")["bytes_freed"] > 2_000_000
    assert "freed 0 B" in cli.text("gc")
    assert cli.text("verify").endswith("no damage")

    pack = max(store.rglob("*"), key=lambda path: path.stat().st_size)
    with pack.open("r+b") as file:
        file.seek(1_000_000)
        file.write(bytes(100))
    assert f"{snapshots[1]} is damaged" in cli.text("verify", status=1)
    assert json.loads(cli("verify", "--json", status=1).stdout)["problems"]
    (tmp_path / "old.tar").write_text("old")
    cli("export", snapshots[1], "old.tar", status=1)
    assert (tmp_path / "old.tar").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["old.tar", "store"]


def test_serve_takes_its_store_from_a_flag(cli):
    serve = ["serve", "--listen", "127.0.0.1:0", "--data-dir", "data", "--store"]
    assert b"nonsense" in cli(*serve, "nonsense://store", status=1).stderr


def test_run_says_what_changed_and_leaves_output_and_status_alone(cli, tmp_path):
    for name in ["data.csv", "old/a", "old/b"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    script = (
        r"printf 'x\377'; echo 1 > data.csv; rm -r old; mkdir -p new/in; touch new/in/f; exit 3"
    )
    done = cli("run", "--copy", ".", "sh", "-c", script, status=3)
    *summary, hint, _retention = done.stderr.decode().splitlines()
    assert done.stdout == b"x\xff"
    assert summary == [
        "sandbank: 3 added, 1 changed, 3 removed",
        "  changed  /workspace/data.csv",
        "  added    /workspace/new/ (2 inside)",
        "  removed  /workspace/old/ (2 inside)",
    ]
    assert len(cli.json(*hint.partition("sandbank ")[2].split())) == 7
    assert cli("run", "--no-track", "touch", "made").stderr == b""


def test_a_long_summary_is_cut_and_keeps_the_workspace(cli):
    script = "cd; touch $(seq 500) /workspace/result"
    lines = cli("run", "sh", "-c", script).stderr.decode().splitlines()
    assert len(lines) == 24
    assert (lines[1], lines[-3]) == ("  added    /workspace/result", "  and 481 more")


@pytest.mark.parametrize(
    ("option", "stream"), [("--patch", "stderr"), ("--patch=-", "stdout"), ("--patch=fix", None)]
)
def test_git_applies_the_patch_of_a_run(cli, tmp_path, option, stream):
    project = tmp_path / "project"
    project.mkdir()
    (project / "edited").write_text("one\n")
    (project / "removed").write_text("gone\n")
    script = r"printf 'two\r\n' > edited; chmod +x edited; rm removed; mkdir d; echo 3 > 'd/a b'"
    done = cli("run", "--copy", "project:/app", option, "sh", "-c", script)
    patch = getattr(done, stream) if stream else (tmp_path / "fix").read_bytes()
    subprocess.run(["git", "apply"], input=patch, cwd=project, check=True)
    assert sorted(os.listdir(project)) == ["d", "edited"]
    assert (project / "edited").read_bytes() == b"two\r\n"
    assert os.access(project / "edited", os.X_OK)
    assert (project / "d/a b").read_text() == "3\n"


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["--patch=absent/fix"], 125, b"absent/fix"),
        (["--patch", "--no-track"], 2, b"--no-track"),
        (["--copy-back"], 2, b"--copy"),
        (["--copy-back", "--copy", ".", "--copy", "."], 125, b"two folders"),
        (["--copy-back", "--copy", "/dev/null"], 125, b"regular file"),
    ],
)
def test_what_cannot_work_is_refused_before_the_command(cli, arguments, status, complaint):
    done = cli("run", *arguments, "--", "echo", "ran", status=status)
    assert complaint in done.stderr
    assert done.stdout == b""


def test_names_and_command_lines_are_escaped(cli, box):
    first = cli.text("snapshot", box.id)
    outputs = [cli("exec", box.id, "--track", "touch", NASTY).stderr]
    second = cli.text("snapshot", box.id)
    outputs += [cli("diff", first).stdout, cli("ls", f"{second}:").stdout]
    cli("restore", box.id, first, NASTY)
    for output in [*outputs, cli("log", box.id).stdout]:
        assert rb"a\u{1b}]0;title\u{7}\nb" in output
        assert b"\x1b" not in output


def test_a_patch_is_escaped_on_a_terminal_only(cli, box):
    snapshot = cli.text("snapshot", box.id)
    box.files.write("file", "\té\x1b[2J\n")
    assert "+\té\x1b[2J" in cli.text("diff", snapshot, "--patch")
    ours, theirs = pty.openpty()
    with open(ours), open(theirs), cli.start("diff", snapshot, "--patch", stdout=theirs) as process:
        assert process.wait(PATIENCE) == 0
        seen = b""
        while b"[2J" not in seen:
            seen += os.read(ours, 4096)
    assert "+\té\\u{1b}[2J" in seen.decode()

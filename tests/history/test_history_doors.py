"""Work that comes through any door is a step of a tracked sandbox's log."""

import io
import re
from pathlib import Path

import e2b
import pytest

from sandbank import Sandbox, Volume
from sandbank.openai_agents import SandbankSandboxClient
from support import vercel
from support.cli import Cli
from support.e2b import E2b
from support.provider import started


@pytest.fixture(scope="module")
def tracking(start_lasting_server):
    return start_lasting_server(config="[defaults]\ntrack = true")


def kinds(box, path):
    return [entry.call or entry.kind for entry in box.log(path)]


def test_e2b(tracking):
    with E2b(tracking).in_this_process(), e2b.Sandbox.create() as made:
        box = Sandbox.connect(made.sandbox_id, **tracking.access)
        assert box.log() == []
        made.files.write("f", "text")
        made.commands.run("echo more >> f")
        made.files.rename("f", "g")
        made.files.remove("g")
        assert kinds(box, "/home/user") == ["write", "command", "rename", "remove"]


def test_vercel(tracking):
    with vercel.Project(tracking).tidy_client() as client:
        made = client.create_sandbox()
        box = Sandbox.connect(made.name, **tracking.access)
        assert box.log() == []
        made.fs.write_text("f", "text")
        vercel.sh(made, "echo more >> f")
        assert kinds(box, "/vercel/sandbox/f") == ["write", "command"]


async def test_the_agents_sdk(tracking):
    session = await started(SandbankSandboxClient(**tracking.access))
    await session.write(Path("f"), io.BytesIO(b"text"))
    await session.exec("echo more >> f")
    with Sandbox.connect(session.sandbox.id, **tracking.access) as box:
        assert kinds(box, "f") == ["write", "command"]


def test_the_command_line_tracks_unless_told_not_to(start_server, tmp_path):
    server = start_server()
    cli = Cli(server.env, tmp_path)
    (tmp_path / "f").write_text("text")
    (tmp_path / "off.toml").write_text("track = false")
    for options in [["--track=false"], ["--manifest", "off.toml"]]:
        assert not (plain := cli.json("create", *options))["track"]
    assert cli.json("update", plain["id"], "--track")["track"]

    Volume.create("data", **server.access).files.write("kept", "")
    id = cli.text("create", "--volume", "data:/data")
    cli("cp", "f", f"{id}:f")
    cli("exec", id, "--", "touch", "g")
    write, command = cli.json("log", id)
    assert cli.json("log", id, "g") == cli.json("log", id, "-n", "1") == [command]
    assert cli.json("log", id, "--older-than", command["id"]) == [write]
    text = cli.text("log", id, "f", "--changes")
    assert re.search(
        rf"{write['id']} .* 1 +write .*/f\n.*covered: /data\n +added +/workspace/f$", text
    )

    removal = cli("exec", id, "--track", "--", "rm", "/data/kept")
    assert b"mounts not covered: /data" in removal.stderr
    assert b"mounts not covered: /data" in cli("restore", id, command["after"]).stdout

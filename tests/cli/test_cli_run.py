"""`sandbank run`, and the private server that it starts."""

import fcntl
import os
import pty
import random
import select
import signal
import socket
import struct
import termios
import time

import pytest

from support import PATIENCE, clean_environment, wait_until
from support.cli import Cli
from support.host import is_served


@pytest.fixture
def cli(start_server, tmp_path):
    cli = Cli(start_server().env, tmp_path)
    yield cli
    assert cli.json("ls") == []


def test_streams_and_status_pass_through(cli):
    data = random.Random(1).randbytes(3_000_000)
    done = cli("run", "--", "sh", "-c", r"cat; printf '\377' >&2; exit 7", input=data, status=7)
    assert (done.stdout, done.stderr) == (data, b"\xff")


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["--", "no-such-program"], 127, b"no-such-program"),
        (["--", "/etc/passwd"], 126, b"/etc/passwd"),
        (["--cwd", "/nowhere", "--", "true"], 125, b"/nowhere"),
        (["--cwd", "/root", "--", "true"], 125, b"/root"),
        (["--user", "nobody-here", "--", "true"], 125, b"nobody-here"),
        (["--copy", "absent", "--", "true"], 125, b"absent"),
        (["--image", "No Name", "--", "true"], 125, b"No Name"),
        (["--grant", "/usr:/mnt", "--", "true"], 125, b"/usr"),
        (["--timeout", "0.1", "--", "sleep", "600"], 124, b"--timeout"),
        (["--memory", "lots", "--", "true"], 2, b"lots"),
    ],
)
def test_each_failure_has_its_status(cli, arguments, status, complaint):
    assert complaint in cli("run", *arguments, status=status).stderr


def test_copies_belong_to_the_user_and_the_first_is_the_start(cli, tmp_path):
    (tmp_path / "a:b").mkdir()
    for name in ["a:b/kept", "a:b/left.log", "single"]:
        (tmp_path / name).write_text(name)
    copies = ["--copy", "a:b:/app", "--copy", "a:b", "--copy", "single", "--exclude", "*.log"]
    script = "pwd; touch made; stat -c '%U %n' . * /workspace/*"
    assert cli.text("run", *copies, "--", "sh", "-c", script).splitlines() == [
        "/app",
        *(f"user {name}" for name in [".", "kept", "made", "/workspace/kept", "/workspace/single"]),
    ]


def test_a_copy_may_go_where_only_root_could_write(cli, tmp_path):
    (tmp_path / "file").touch()
    copies = ["--copy", "file:/usr/local/bin", "--copy", ".:/opt"]
    assert cli.text("run", *copies, "--", "stat", "-c", "%U", "file", "/opt/file") == "user\nuser"


def test_options_reach_the_command(cli):
    cli.env["PASSED"] = "on"
    options = ["-e", "A=b=c", "-e", "PASSED", "--user", "root", "--cwd", "/tmp"]
    assert cli.text("run", *options, "sh", "-c", "echo $A $PASSED $(id -u) $PWD") == "b=c on 0 /tmp"


def test_keep_leaves_the_sandbox(cli):
    sandbox = cli("run", "--keep", "--no-track", "--", "touch", "made").stderr.split()[-1].decode()
    assert [file["name"] for file in cli.json("ls", sandbox)] == ["made"]
    cli("rm", sandbox)


def test_input_that_stays_open_does_not_hold_it(cli):
    with cli.start("run", "--", "true") as process:
        assert process.wait(PATIENCE) == 0


def test_a_closed_output_ends_it_quietly(cli):
    with cli.start("run", "--", "yes") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("script", ["echo; sleep 600", "yes"])
def test_a_signal_ends_it_even_if_nobody_reads(cli, number, script):
    with cli.start("run", "--", "sh", "-c", script) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(PATIENCE) == 128 + number


def test_the_sandbox_of_a_killed_run_will_expire(cli):
    with cli.start("run", "--", "sh", "-c", "echo; sleep 600") as process:
        process.stdout.readline()
    [sandbox] = cli.json("ls")
    assert sandbox["expires_at_ms"] / 1000 <= time.time() + 60
    cli("rm", sandbox["id"])


def test_a_terminal_is_passed_on_resized_and_restored(cli):
    ours, theirs = pty.openpty()

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 4096)

    resize(30, 100)
    before = termios.tcgetattr(theirs)
    script = "trap 'stty size' WINCH; trap 'exit 9' INT; stty size; while :; do sleep 0.05; done"
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with open(ours), open(theirs), cli.start("run", "sh", "-c", script, **streams) as process:
        expect(b"30 100")
        resize(40, 120)
        process.send_signal(signal.SIGWINCH)
        expect(b"40 120")
        os.write(ours, b"\x03")
        assert process.wait(PATIENCE) == 9
        assert termios.tcgetattr(theirs) == before


@pytest.fixture
def private(tmp_path):
    # Longer than the address of a Unix socket can be.
    data_dir = tmp_path / ("long" * 30)
    data_dir.mkdir()
    (data_dir / "config.toml").write_text('idle_exit = "1s"')
    env = clean_environment(SANDBANK_DATA_DIR=data_dir, SANDBANK_API_KEY="for-another-server")
    yield Cli(env, tmp_path), data_dir
    wait_until(lambda: not is_served(data_dir))


def test_two_clients_share_a_private_server_that_ends_by_itself(private):
    cli, data_dir = private
    with cli.start("create") as first, cli.start("create") as second:
        ids = {
            process.communicate(timeout=PATIENCE)[0].decode().strip() for process in (first, second)
        }
        assert (first.returncode, second.returncode) == (0, 0)
    wait_until(lambda: not is_served(data_dir))
    assert {sandbox["id"] for sandbox in cli.json("ls")} == ids
    cli("rm", *ids)


def test_a_service_keeps_a_private_server_until_its_sandbox_stops(private):
    cli, data_dir = private
    # It outlasts the idle time, and then crashes, which leaves a moment with no process.
    made = cli.text("create", "--service", "beat=sleep 1.5; echo >>/tmp/beats; false")
    beats = f"sandboxes/{made}/upper/**/tmp/beats"
    wait_until(lambda: any(file.stat().st_size >= 2 for file in data_dir.glob(beats)))
    cli("stop", made)
    wait_until(lambda: not is_served(data_dir))
    assert cli.json("services", made)[0]["state"] == "stopped"
    cli("rm", made)


def test_a_private_server_that_cannot_start_says_why(private):
    cli, data_dir = private
    (data_dir / "config.toml").write_text("misspelt = 1")
    assert b"misspelt" in cli("run", "--", "true", status=125).stderr


def test_an_unreachable_server_is_named(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        cli = Cli(clean_environment(SANDBANK_URL=url, SANDBANK_API_KEY="the-secret"), tmp_path)
        complaint = cli("ls", status=1).stderr.decode()
    assert url in complaint
    assert "the-secret" not in complaint

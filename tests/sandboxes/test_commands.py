import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbank import Sandbox, errors
from support import PATIENCE, wait_until
from support.data import MIB, is_running, noise, sh

pytestmark = pytest.mark.without_root("single")

SCATTERED = "sleep 600 & (setsid nohup sleep 600 >/dev/null 2>&1 &); echo up; sleep 600"


def read_until(output, text):
    seen = ""
    while text not in seen:
        seen += next(output).text
    return seen


def test_a_result(box):
    result = box.run(r"printf 'é\xff'; [[ -n $BASH ]] && echo bad >&2; exit 3")
    assert (result.exit_code, result.stdout, result.stderr) == (3, "é\ufffd", "bad\n")
    assert (result.stdout_bytes, result.signal, result.truncated) == (b"\xc3\xa9\xff", None, False)
    killed = box.run("kill -TERM $$")
    assert (killed.exit_code, killed.signal) == (143, signal.SIGTERM)


def test_a_list_meets_no_shell(box):
    assert box.run(["printf", "%s|", "$HOME", "a b", "", "*"]).stdout == "$HOME|a b||*|"


def test_the_users_own_programs_come_last_in_the_default_path(box):
    for name in ["mine", "true"]:
        box.files.write(f"/home/user/.local/bin/{name}", "#!/bin/sh\necho mine\n", mode=0o755)
    assert box.run(["mine"]).stdout == sh(box, "mine; env true") == "mine\n"
    assert sh(box, "echo $PATH", env={"PATH": "/bin"}) == "/bin\n"
    assert sh(box, "echo $PATH", env={"HOME": "/tmp"}).endswith(":/bin:/tmp/.local/bin\n")
    assert sh(box, "echo $PATH", env={"HOME": "/a:b"}).endswith(":/sbin:/bin\n")


@pytest.mark.needs_users
def test_user_cwd_and_env(server):
    with server.create(env={"A": "box", "B": "box"}) as box:
        script = 'echo "$(id -un) $PWD $HOME $A $B"'
        assert sh(box, script) == "user /workspace /home/user box box\n"
        changed = sh(box, script, user="root", cwd="/tmp", env={"B": "é $(x)"})
        assert changed == "root /tmp /root box é $(x)\n"


@pytest.mark.parametrize(
    ("command", "options", "expected"),
    [
        (["no-such-program"], {}, errors.NotFound),
        ("true", {"cwd": "missing"}, errors.NotFound),
        ([], {}, errors.InvalidArgument),
        (["echo", "a\0b"], {}, errors.InvalidArgument),
        ("true", {"env": {"A=B": "c"}}, errors.InvalidArgument),
        ("true", {"env": {"A": 1}}, errors.InvalidArgument),
        ("true", {"env": {"A": None}}, errors.InvalidArgument),
        ("true", {"timeout": -1}, errors.InvalidArgument),
        ("true", {"shell": True}, TypeError),
    ],
)
def test_what_cannot_start(box, command, options, expected):
    for call in (box.run, box.start):
        with pytest.raises(expected):
            call(command, **options)


def test_stdin(box):
    data = noise(8 * MIB)
    assert box.run("cat").stdout == ""
    assert box.run("cat", stdin="é").stdout == "é"
    for stdin in (data, io.BytesIO(data)):
        assert box.run("cat", stdin=stdin).stdout_bytes == data
    assert box.run("head -c 1", stdin=data).stdout_bytes == data[:1]


def test_a_pipe_that_stays_open_does_not_hold_the_call(box):
    reading, writing = os.pipe()
    with open(reading, "rb") as stdin, open(writing, "wb", buffering=0) as feed:
        feed.write(b"line\n")
        assert box.run("head -n 1", stdin=stdin).stdout == "line\n"


def test_callbacks_get_text_while_the_command_runs(box):
    stdout, stderr = [], []

    def on_stdout(text):
        stdout.append(text)
        box.files.write("go", "")

    script = r"printf 'a\xe2\x82'; until [ -e go ]; do sleep 0.01; done; printf '\xac'; echo e >&2"
    box.run(script, on_stdout=on_stdout, on_stderr=stderr.append)
    assert (stdout, stderr) == (["a", "€"], ["e\n"])


def test_an_exception_from_a_callback_kills_the_command(box):
    with pytest.raises(KeyError):
        box.run(SCATTERED, on_stdout={}.pop)
    assert not is_running(box, "sleep")


def test_a_timeout_kills_the_tree_and_keeps_the_output(box):
    with pytest.raises(errors.Timeout) as raised:
        box.run(SCATTERED, timeout=1)
    assert (raised.value.result.stdout, raised.value.result.signal) == ("up\n", signal.SIGKILL)
    assert not is_running(box, "sleep")


def test_a_background_child_does_not_hold_the_call(box):
    assert box.run("sleep 600 & echo done").stdout == "done\n"
    wait_until(lambda: is_running(box, "sleep"))


def test_output_past_the_bound_is_counted(box):
    seen = []
    result = box.run("yes | head -c 1000000", max_output=10, on_stdout=seen.append)
    assert (result.stdout, result.truncated, result.dropped) == ("y\n" * 5, True, 999_990)
    assert sum(map(len, seen)) == 1_000_000


def test_a_slow_reader_holds_the_command_back_and_misses_nothing(box):
    command = box.start("echo up; read; head -c 100M /dev/zero; touch done", stdin=True)
    with command.output() as output:
        read_until(output, "up\n")
        command.send("\n")
        with pytest.raises(errors.Timeout):
            command.wait(timeout=1)
        assert not box.files.exists("done")
        assert sum(len(piece.data) for piece in output) == 100 * MIB and output.dropped == 0


def test_output_goes_on_after_a_broken_connection(proxied_box, proxy):
    trap = proxy.cut(b"/commands/run", reply_bytes=100_000)
    assert proxied_box.run("seq 100000").stdout.split() == list(map(str, range(1, 100_001)))
    assert trap.sprung.is_set()


def test_a_wait_outlasts_any_number_of_cuts(proxied_box, proxy):
    traps = [proxy.cut(b"?wait=true", request_bytes=1) for _ in range(15)]
    command = proxied_box.start("read line", stdin=True)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(command.wait)
        traps[-1].wait()
        command.send("\n")
        assert waiting.result().exit_code == 0


def test_a_terminal(box):
    assert box.run("test -t 0 && stty size >&2", pty=True).stdout == "24 80\r\n"
    command = box.start("stty size; read; stty size; sleep 600", pty=(100, 30))
    output = command.output()
    read_until(output, "30 100")
    command.resize(120, 40)
    command.send("\n")
    read_until(output, "40 120")
    wait_until(lambda: is_running(box, "sleep"))
    command.send("\x03")
    assert command.wait().exit_code == 130


@pytest.mark.parametrize("text", ["", "abc", "abc\n"])
def test_a_terminals_input_ends_even_in_the_middle_of_a_line(box, text):
    for stdin in (text, io.BytesIO(text.encode())):
        box.run("cat > f", stdin=stdin, pty=True, timeout=PATIENCE)
        assert box.files.read("f") == text


def test_reattaching_from_another_client(box, server):
    started = box.start("echo $$; cat; echo end >&2; exit 4", stdin=True)
    command = Sandbox.connect(box.id, **server.access).attach(started.id)
    assert [(info.id, info.exit_code) for info in box.commands()] == [(command.id, None)]
    with command.output() as output:
        assert read_until(output, "\n") == f"{command.pid}\n"
    command.send(b"fed\n")
    command.close_stdin()
    result = command.wait()
    assert (result.exit_code, result.stdout, result.stderr) == (4, f"{command.pid}\nfed\n", "end\n")
    rest = sorted((piece.kind, piece.text) for piece in command.output(offset=output.offset))
    assert rest == [("stderr", "end\n"), ("stdout", "fed\n")]
    with pytest.raises(errors.InvalidArgument):
        command.send("late")
    with pytest.raises(errors.NotFound):
        box.attach("unknown")


def test_replay_is_bounded_and_says_so(box):
    command = box.start("head -c 10M /dev/zero; printf end")
    result = command.wait()
    assert result.truncated and result.stdout.endswith("end")
    assert result.dropped + len(result.stdout_bytes) == 10 * MIB + 3
    output = command.output()
    assert b"".join(piece.data for piece in output) == result.stdout_bytes
    assert output.dropped == result.dropped


def test_kill_takes_all_children_and_no_others(box):
    command, bystander = box.start(SCATTERED), box.start(["cat"], stdin=True)
    read_until(command.output(), "up")
    command.kill()
    assert not is_running(box, "sleep") and command.info().exit_code == 137
    assert bystander.info().exit_code is None


def test_signal(box):
    command = box.start("trap 'exit 7' USR1; echo up; while :; do sleep 0.01; done")
    read_until(command.output(), "up")
    command.signal(signal.SIGUSR1)
    assert command.wait().exit_code == 7

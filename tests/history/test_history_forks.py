"""Forks, and sandboxes that are paused or stopped."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sandbank import Sandbox, errors
from support import wait_until
from support.data import is_running, names, sh
from support.history import as_root, kinds, state
from support.host import descendants

pytestmark = pytest.mark.without_root("subordinate")

TICKER = "while :; do printf . >>ticks; sleep 0.001; done"


@pytest.mark.parametrize("paused", [False, True])
def test_eight_forks_are_independent(box, paused):
    box.files.write("file", "original")
    if paused:
        box.pause()
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        forks = list(pool.map(lambda _: stack.enter_context(box.fork()), range(8)))
        for fork in forks:
            sh(fork, f"printf ' {fork.id}' >>file; touch {fork.id}")
        for fork in forks:
            assert fork.files.read("file") == f"original {fork.id}"
            assert set(names(fork)) == {"file", fork.id}
    assert (box.files.read("file"), names(box)) == ("original", ["file"])
    assert box.info().state == ("paused" if paused else "running")


def test_folders_rename_in_a_fork(server, box):
    box.files.batch({"old/inner/file": "content", "old/gone": "soon"})
    with box.fork() as fork:
        # Unlike `mv`, these do not fall back on copying.
        fork.files.rename("old", "new")
        fork.files.rename("new/inner", "outer")
        if server.user == "root":
            fork.files.rename("/usr/share/misc", "/opt/misc", user="root")
        sh(fork, "rm new/gone; mkdir old")
        wanted = state(fork)
        with fork.fork() as second:
            assert state(second) == wanted
            assert (names(second, "old"), second.files.read("outer/file")) == ([], "content")


@pytest.mark.parametrize(
    ("script", "changed"),
    [
        ("echo more >>one", {"one": "modified", "d/two": "modified", "three": "modified"}),
        ("chmod 600 three", {"one": "modified", "d/two": "modified", "three": "modified"}),
        ("echo more >>one; rm one", {"one": "removed", "d/two": "modified", "three": "modified"}),
        ("rm one", {"one": "removed"}),
        ("ln d/two four", {"four": "added"}),
        ("mv three four", {"three": "removed", "four": "added"}),
        ("echo own >new; mv new one", {"one": "modified"}),
    ],
)
def test_hard_links_stay_linked_in_a_fork(box, script, changed):
    sh(box, "mkdir d; echo data >one; ln one d/two; ln one three")
    original = state(box)
    with box.fork() as fork:
        result = fork.run(script, track=True)
        assert kinds(result.changes) == {f"/workspace/{n}": kind for n, kind in changed.items()}
        wanted = state(fork)
        with fork.fork() as second:
            assert state(second) == wanted
        fork.restore(result.before)
        assert state(fork) == state(box) == original


@pytest.mark.needs_root
def test_a_long_chain_of_forks(start_server, size):
    # Either way, the stack of layers reaches its limit more than once.
    length = size(60, 200)
    box = start_server().create()
    as_root(box, "mkdir 0; echo kept >0/file; : >count; ln count linked; rm /usr/bin/yes")
    for number in range(1, length + 1):
        with box:
            box = box.fork()
        box.files.rename(str(number - 1), str(number))
        sh(box, f"echo {number} >>count", user="root")
    with box:
        assert names(box) == [str(length), "count", "linked"]
        numbers = map(str, range(1, length + 1))
        assert sh(box, f"cat {length}/file linked").split() == ["kept", *numbers]
        assert not box.files.exists("/usr/bin/yes")


def test_a_pause_holds_processes_until_the_resume(box):
    ticker = box.start(TICKER)
    wait_until(lambda: box.files.exists("ticks"))
    assert box.pause().state == box.pause().state == "paused"
    size = box.files.stat("ticks").size
    for call in [lambda: box.run("true"), lambda: box.start("true"), lambda: ticker.signal(15)]:
        with pytest.raises(errors.NotRunning, match="paused"):
            call()
    snapshot = box.snapshot()
    box.files.write("note", "written while paused")
    assert kinds(box.diff(snapshot)) == {"/workspace/note": "added"}
    box.restore(snapshot)
    assert names(box) == ["ticks"] and box.files.stat("ticks").size == size
    assert box.resume().state == box.resume().state == "running"
    wait_until(lambda: box.files.stat("ticks").size > size)


@pytest.mark.parametrize("paused", [False, True])
def test_a_stopped_sandbox_has_files_and_no_process(start_server, paused):
    server = start_server(config="spare_sandboxes = 0")
    servers_own = descendants(server.pid)
    with server.create() as box:
        box.files.write("file", "old")
        sleeper = box.start("setsid sleep 1000 & sleep 1000")
        if paused:
            box.pause()
        assert box.stop().state == box.stop().state == "stopped"
        assert descendants(server.pid) == servers_own
        assert sleeper.info().exit_code == 128 + 9
        with pytest.raises(errors.NotRunning, match="stopped"):
            box.run("true")

        assert box.files.read("file") == "old"
        snapshot = box.snapshot()
        box.files.write("file", "new")
        with box.fork() as fork:
            assert sh(fork, "cat file") == "new"
        box.restore(snapshot)
        assert box.info().state == "stopped"
        wait_until(lambda: descendants(server.pid) == servers_own, "the file calls' process to end")
        assert box.resume().state == "running"
        assert sh(box, "cat file") == "old" and not is_running(box, "sleep")


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_paused_and_stopped_sandboxes_are_stopped_after_a_restart(start_server, end):
    server = start_server()
    paused = server.create()
    paused.files.write("file", "kept")
    paused.start("sleep 1000")
    stopped = paused.fork()
    stopped.files.write("file", " too", append=True)
    paused.pause()
    stopped.stop()
    getattr(server, end)()
    again = start_server(data_dir=server.data_dir)
    for id, content in [(paused.id, "kept"), (stopped.id, "kept too")]:
        with Sandbox.connect(id, **again.access) as box:
            assert (box.info().state, box.files.read("file")) == ("stopped", content)
            box.resume()
            assert sh(box, "cat file") == content and not is_running(box, "sleep")


def test_a_paused_sandbox_can_be_deleted(start_server):
    server = start_server(config="spare_sandboxes = 0")
    servers_own = descendants(server.pid)
    with server.create() as box:
        box.start("sleep 1000")
        box.pause()
    wait_until(lambda: descendants(server.pid) == servers_own, "its processes to end")


@pytest.mark.needs_root
def test_a_fork_has_the_settings_and_none_of_the_processes(server):
    settings = {"env": {"KEPT": "yes"}, "metadata": {"a": "1"}, "processes": 99, "timeout": 600}
    with server.create(**settings) as box:
        box.start("sleep 1000")
        wait_until(lambda: is_running(box, "sleep"))
        with box.fork(metadata={"b": "2"}) as fork:
            info = fork.info()
            assert (info.metadata, info.processes, info.expires) == ({"a": "1", "b": "2"}, 99, None)
            assert sh(fork, "echo $KEPT") == "yes\n" and not is_running(fork, "sleep")
        assert is_running(box, "sleep")

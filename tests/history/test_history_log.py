"""Tracked sandboxes: every command and file call is a step, and the log adds up to the files."""

import io
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from sandbank import AsyncSandbox, Sandbox, Volume, errors
from support import CHECKOUT, wait_until
from support.data import MIB, GatedStream, contents, member, noise, sh, tar_of

# Waits for a line on standard input, then runs it.
OBEY = 'while read -r line; do eval "$line"; done'


@pytest.fixture
def box(server):
    with server.create(track=True) as box:
        yield box


def short(path):
    return path.removeprefix("/workspace/")


def told(entry):
    return {short(change.path): change.kind for change in entry.changes}


def story(box, *path, **page):
    return [(entry.call or entry.kind, told(entry)) for entry in box.log(*path, **page)]


def appears(box, path):
    wait_until(lambda: box.files.exists(path), f"{path} to appear")


def leave_behind(box, script):
    """Starts a process that outlives its command. Calling the result makes it run the script."""
    wait = "until [ -e /dev/shm/go ]; do sleep 0.01; done; rm /dev/shm/go"
    sh(box, f"({wait}; {script}) >/dev/null 2>&1 &")
    return lambda: sh(box, "(sleep 0.2; touch /dev/shm/go) >/dev/null 2>&1 &")


@pytest.mark.without_root("subordinate")
def test_every_command_and_file_call_is_a_step(box, tmp_path):
    assert box.info().track and box.log() == []
    (tmp_path / "u").write_text("u")
    files = box.files
    files.write("d/a", "a")
    files.write("large", noise(MIB))
    files.batch({"b": "b", "c": noise(100_000)})
    with files.open("opened", "wb") as opened:
        opened.write(noise(9 * MIB))
    files.import_tar("in", io.BytesIO(tar_of(member("t"))))
    files.upload(tmp_path, "up")
    files.make_dir("m")
    files.rename("b", "m/b")
    files.chmod("c", 0o600)
    files.symlink("link", "c")
    files.remove("d", recursive=True)
    result = box.run("echo more >> c")
    box.start("touch started").wait()
    box.run("touch typed", pty=True)
    files.read("c", encoding=None)
    with pytest.raises(errors.NotFound):
        files.remove("missing")
    with pytest.raises(errors.NotFound):
        box.run(["no-such-program"])
    assert story(box) == [
        ("write", {"d": "added", "d/a": "added"}),
        ("write", {"large": "added"}),
        ("write", {"b": "added", "c": "added"}),
        ("write", {"opened": "added"}),
        ("import", {"in": "added", "in/t": "added"}),
        ("import", {"up": "added", "up/u": "added"}),
        ("make_dir", {"m": "added"}),
        ("rename", {"b": "removed", "m/b": "added"}),
        ("chmod", {"c": "modified"}),
        ("symlink", {"link": "added"}),
        ("remove", {"d": "removed", "d/a": "removed"}),
        ("command", {"c": "modified"}),
        ("command", {"started": "added"}),
        ("command", {"typed": "added"}),
    ]
    log = box.log()
    assert len({entry.id for entry in log}) == len(log)
    assert [entry.before for entry in log[1:]] == [entry.after for entry in log[:-1]]
    assert not any(entry.overlaps or entry.gap or entry.running for entry in log)
    assert log[7].paths == ["/workspace/b", "/workspace/m/b"]
    assert (log[11].id, log[11].changes) == (result.step, result.changes)
    assert (log[11].before, log[11].after) == (result.before.id, result.after.id)


def test_an_idle_sandbox_is_scanned_at_most_once_for_each_step(start_server):
    def scans():
        lines = server.call("GET", "/metrics").body.decode().splitlines()
        return sum(int(one.split()[1]) for one in lines if one.startswith("sandbank_scans_total"))

    server = start_server()
    box = server.create(track=True)
    box.files.write("first", "")
    before = scans()
    box.files.write("f", "")
    box.run("true")
    box.log()
    # A step that plainly changed nothing needs none.
    assert before + 1 <= scans() <= before + 2


def test_tracking_is_set_at_create_later_in_a_manifest_and_by_default(start_server, tmp_path):
    server = start_server(config="[defaults]\ntrack = true")
    manifest = tmp_path / "sandbank.toml"
    manifest.write_text("track = false")
    assert server.create().info().track
    assert not server.create(manifest=manifest).info().track
    assert server.create(manifest=manifest, track=True).info().track

    box = server.create(track=False)
    box.files.write("early", "")
    assert box.update(track=True).track and box.update(cpus=1).track
    box.files.write("seen", "")
    assert not box.update(track=False).track
    box.files.write("unseen", "")
    assert box.run("true").changes is None and not box.fork().info().track
    assert story(box) == [("write", {"seen": "added"}), ("command", {})]
    box.update(track=True)
    assert story(box)[2:] == [("unexplained", {"unseen": "added"})]


def test_what_no_step_explains_is_a_step_of_its_own(box):
    for name, notice in [("one", box.log), ("two", lambda: box.run("true")), ("3", box.snapshot)]:
        leave_behind(box, f"touch {name}")()
        appears(box, name)
        notice()
        [entry] = box.log(name)
        assert (entry.kind, told(entry)) == ("unexplained", {name: "added"})
        assert box.diff(entry.before, entry.after) == entry.changes
    assert [entry.kind for entry in box.log(limit=2)] == ["unexplained", "snapshot"]


def test_overlapping_steps_say_so_and_calls_keep_their_own_changes(box):
    long = box.start(OBEY, stdin=True)
    long.send("touch early\n")
    appears(box, "early")
    box.files.write("written", "")
    [running, write] = box.log()
    assert running.running and running.after is None and told(running) == {"early": "added"}
    assert (running.overlaps, write.overlaps) == ([write.id], [long.id])

    quick = box.run("touch shared")
    long.send("touch late; exit\n")
    long.wait()
    assert story(box) == [
        ("command", {"early": "added", "late": "added", "shared": "added"}),
        ("write", {"written": "added"}),
        ("command", {"shared": "added"}),
    ]
    assert box.log()[0].overlaps == [write.id, quick.step] and not box.log()[0].running


def test_file_calls_are_not_blamed_for_each_other_or_for_a_busy_process(box):
    sh(box, "mkdir real; ln -s real link; (while :; do echo >> ticks; done) >/dev/null 2>&1 &")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: box.files.write(f"link/{number}", ""), range(8)))
    writes = [entry for entry in box.log() if entry.call]
    assert len(writes) == 8
    for entry in writes:
        assert told(entry) == {short(entry.paths[0]).replace("link", "real"): "added"}
    assert box.log("ticks")[-1].kind == "unexplained"


@pytest.mark.parametrize("call", ["write", "import_tar"])
def test_a_slow_upload_keeps_no_other_step_waiting(box, call):
    content = noise(4 * MIB)
    source = GatedStream(content if call == "write" else tar_of(member("f", content)), after=MIB)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(getattr(box.files, call), "very/slow", source)
        source.reached.wait()
        box.files.write("quick", "")
        source.opened.set()
        slow.result()
    assert [entry.kind for entry in box.log()] == ["file", "file"]
    assert list(told(box.log()[0])) == ["quick"] and "very" in told(box.log()[1])


async def test_the_log_of_a_path_and_its_pages(box, server):
    for number in range(70):
        box.files.write(f"{'src' if number % 10 == 0 else 'src2'}/{number}", "")
    log = box.log()
    assert box.log("src") == box.log("/workspace/src/") == log[::10]
    assert box.log("src/10") == [log[10]] and box.log("nowhere") == []
    assert box.log(limit=3) == log[-3:] and box.log(older_than=log[0]) == []
    assert box.log(limit=40, older_than=log[45].id) == log[5:45]
    twin = await AsyncSandbox.connect(box.id, **server.access)
    assert await twin.log("src", limit=2, older_than=log[30]) == [log[10], log[20]]
    route = f"/api/v1/sandboxes/{box.id}/log?limit=1&max_changes=1&older_than={log[1].id}"
    [first] = server.call("GET", route).json()
    assert (len(first["changes"]), first["change_count"]) == (1, 2)
    with pytest.raises(errors.NotFound, match="no step"):
        box.log(older_than="st0")
    with pytest.raises(errors.InvalidPath):
        box.log("../etc")
    assert box.log(limit=1, older_than=log[1], max_changes=1)[0].changes == log[0].changes[:1]


@pytest.mark.parametrize("count", [0, 3, 4, 5])
async def test_steps_come_newest_first_a_page_at_a_time(box, async_box, monkeypatch, count):
    for module in ["_sandbox", "_async"]:
        monkeypatch.setattr(f"sandbank.{module}.LOG_PAGE", 2)
    for number in range(count):
        box.files.write(str(number), "")
    log = box.log()
    assert list(box.steps()) == [step async for step in async_box.steps()] == log[::-1]
    assert list(box.steps("1")) == log[1:2]
    counted = [(step.changes, step.change_count) for step in box.steps(max_changes=0)]
    assert counted == [([], 1)] * count


def test_a_running_commands_long_list_is_whole_in_a_fork_and_after_a_crash(start_server):
    server = start_server()
    box = server.create(track=True)
    command = box.start("touch {1..600}; echo; sleep 600")
    next(command.output())
    box.files.write("other", "")
    made = dict.fromkeys(map(str, range(1, 601)), "added")
    assert told(box.log()[0]) == made
    fork = box.fork()
    box.files.write("another", "")
    server.kill()
    server = start_server(data_dir=server.data_dir)
    box, fork = (Sandbox.connect(one.id, **server.access) for one in [box, fork])
    assert [told(step) for step in box.log()] == [made, {"other": "added"}, {"another": "added"}]
    box.store.delete(box.log()[0].before)
    assert told(fork.log()[0]) == made


def test_a_step_with_too_many_changes_to_list_is_still_found_by_path(box):
    deep = "/".join(["d" * 250] * 15)
    result = box.run(f"mkdir -p {deep}; (cd {deep}; seq 4600 | xargs touch); touch last")
    [entry] = box.log("last")
    assert (entry.id, entry.change_count) == (result.step, 4616)
    assert 4000 < len(entry.changes) < 4600 and box.log("neither") == []


def test_steps_go_on_through_a_pause_and_a_stop_and_hold_up_no_delete(box):
    command = box.start("touch made; sleep 1000")
    appears(box, "made")
    box.pause()
    box.files.write("paused", "")
    box.stop()
    wait_until(lambda: not box.log()[0].running, "the command's step to end")
    box.files.write("stopped", "")
    assert [list(told(entry)) for entry in box.log()] == [["made"], ["paused"], ["stopped"]]
    assert box.log()[0].id == command.id and not any(entry.gap for entry in box.log())
    box.resume()
    box.start("sleep 1000")
    box.delete()


def test_a_forks_log_begins_with_its_parents_and_outlives_it(start_server):
    server = start_server()
    parent = server.create(track=True)
    first = parent.run("touch one")
    parent.files.write("two", "")
    inherited = parent.log()
    fork, early = parent.fork(), parent.fork(first.after)
    assert parent.fork(parent.store.name(first.after, "kept")).log() == inherited[:1]
    parent.files.write("not inherited", "")
    fork.files.write("three", "")
    parent.purge()
    server.kill()
    access = start_server(data_dir=server.data_dir).access
    fork, early = (Sandbox.connect(one.id, **access) for one in (fork, early))
    assert fork.log()[:2] == inherited and story(fork)[2:] == [("write", {"three": "added"})]
    assert fork.log("one") == early.log() == inherited[:1]
    with fork.fork() as grandchild:
        assert grandchild.log() == fork.log()


def test_changes_that_a_killed_server_never_saw_are_logged_by_the_next(start_server):
    server = start_server()
    box = server.create(track=True)
    command = box.start(OBEY, stdin=True)
    box.files.write("first", "")
    command.send("touch unseen\n")
    appears(box, "unseen")
    server.kill()
    box = Sandbox.connect(box.id, **start_server(data_dir=server.data_dir).access)
    assert story(box)[1:] == [("write", {"first": "added"}), ("unexplained", {"unseen": "added"})]
    assert not box.log()[0].running


def test_steps_and_restores_name_the_mounts_that_they_did_not_cover(start_server):
    server = start_server()
    volume = Volume.create("data", **server.access)
    volume.files.batch({"a": "a", "b": "b"})
    box = server.create(track=True, volumes={"/data": volume})
    result = box.run("rm /data/a")
    assert (result.exit_code, result.changes, result.uncovered) == (0, [], ["/data"])
    box.files.remove("/data/b")
    report = box.restore(result.before)
    assert report.uncovered == ["/data"] and box.log()[-1].id == report.step
    assert [(entry.changes, entry.uncovered) for entry in box.log()] == [([], ["/data"])] * 3


@pytest.mark.parametrize("track", [True, False])
def test_a_restore_is_a_step_with_its_changes(server, track):
    with server.create(track=track) as box:
        empty = box.snapshot()
        sh(box, "touch a b")
        box.restore(empty, ["a"])
        box.restore(empty)
        assert story(box)[2:] == [("restore", {"a": "removed"}), ("restore", {"b": "removed"})]


def test_a_failed_recording_is_a_gap_and_the_work_goes_on(start_server):
    host = start_server()
    box = host.tenant("ann", snapshot_bytes=MIB).create(track=True)
    box.files.write("big", noise(2 * MIB))
    result = box.run("touch ran; echo fine", track=True)
    assert (result.stdout, result.changes) == ("fine\n", None) and "snapshots" in result.gap
    box.files.write("written", "")
    assert box.run("ls").stdout.split() == ["big", "ran", "written"]
    assert [bool(entry.gap) for entry in box.log()] == [False, True, True, True]

    host.tenant("ann")
    assert story(box)[4:] == [("unexplained", {"ran": "added", "written": "added"})]
    assert box.run("touch again").changes


def test_the_first_releases_entries_gain_ids_and_changes(start_server):
    server = start_server()
    box = server.create()
    result = box.run("touch made", track=True)
    snapshot = box.snapshot()
    box.restore(result.before)
    entries = server.call("GET", f"/api/v1/sandboxes/{box.id}/log").json()
    server.stop()
    released = (CHECKOUT / "tests/fixtures/state-v2.sql").read_text()
    table = released[released.index("CREATE TABLE log") :].partition(";")[0]
    fields = {"command": [], "snapshot": [], "restore": ["snapshot", "paths", "before"]}
    with closing(sqlite3.connect(server.data_dir / "state.db")) as database, database:
        drop = "DROP TABLE log; DROP TABLE steps; DROP TABLE log_tips"
        database.executescript(f"{drop}; {table}; PRAGMA user_version = 2")
        # That release numbered a command when it ended, so not in the order of the times.
        for number, entry in enumerate(reversed(entries)):
            kept = ["at_ms", "kind", *(fields[entry["kind"]] or [entry["kind"]])]
            old = json.dumps({name: entry[name] for name in kept})
            row = (box.id, number, entry["id"], old)
            database.execute("INSERT INTO log VALUES (?, ?, ?, ?)", row)
        database.execute("INSERT INTO log VALUES (?, 9, 'damaged', '{')", [box.id])
    box = Sandbox.connect(box.id, **start_server(data_dir=server.data_dir).access)
    command, taken, restore = box.log()
    assert (command.id, command.changes) == (result.step, result.changes)
    assert (command.before, command.after) == (result.before.id, result.after.id)
    assert (taken.id, restore.before) == (snapshot.id, entries[2]["before"])
    assert box.log("made") == [command]


@pytest.mark.without_root("subordinate")
@pytest.mark.parametrize("round", range(3))
def test_the_log_adds_up_to_the_files(box, chance, size, round):
    def name():
        return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    def script():
        one, other, text = name(), name(), chance.random()
        scripts = [f"echo {text} >> {one}", f"mkdir -p {one}", f"rm -r {one}", f"mv {one} {other}"]
        return chance.choice(scripts)

    def in_the_background():
        box.files.write("/dev/shm/orders", f"{script()}; rm /dev/shm/orders\n", overwrite="replace")
        wait_until(lambda: not box.files.exists("/dev/shm/orders"), "the order to be obeyed")

    def restore():
        if befores := [entry.before for entry in box.log() if entry.before]:
            box.restore(chance.choice(befores), chance.choice([None, [name()]]))

    obey = "while sleep 0.02; do [ -e /dev/shm/orders ] && sh /dev/shm/orders; done"
    box.run(f"({obey}) >/dev/null 2>&1 &")
    actions = [
        lambda: box.files.write(name(), str(chance.random())),
        lambda: box.files.batch({name(): str(chance.random()), name(): ""}),
        lambda: box.files.import_tar(name(), io.BytesIO(tar_of(member(name(), b"imported")))),
        lambda: box.files.rename(name(), name()),
        lambda: box.files.remove(name(), recursive=True),
        lambda: box.run(f"{script()}; {script()}"),
        in_the_background,
        restore,
        box.snapshot,
        box.log,
    ]
    for _ in range(size(50, 1000)):
        with suppress(errors.SandbankError):
            chance.choice(actions)()

    replayed = {}
    for entry in box.log():
        assert entry.gap is None
        for change in entry.changes:
            path = short(change.path)
            assert (path in replayed) == (change.kind != "added"), (entry, change)
            if change.kind == "removed":
                del replayed[path]
            elif change.file_kind == "file":
                replayed[path] = box.store.files(entry.after).read(change.path, encoding=None)
            else:
                replayed[path] = None
    assert replayed and replayed == contents(box)

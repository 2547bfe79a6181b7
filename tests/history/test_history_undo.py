"""Undo takes back one step, and keeps the rest."""

import pytest

from sandbank import errors
from support import wait_until
from support.cli import Cli
from support.data import names, sh
from support.history import FURNISHINGS, state

pytestmark = pytest.mark.without_root("subordinate", "single")


@pytest.fixture
def box(server):
    with server.create(track=True) as box:
        yield box


def timeless(box):
    return {path: entry | {"modified": None} for path, entry in state(box).items()}


def test_of_three_edits_to_a_file_only_the_first_goes(box):
    sh(box, "seq 20 >file")
    first, _, _ = (box.run(f"sed -i {line}s/$/x/ file") for line in [1, 10, 20])
    report = box.undo(first)
    assert [line for line in box.files.read("file").split() if "x" in line] == ["10x", "20x"]
    assert report.changed == 1 and not report.conflicts
    last = box.log()[-1]
    assert (last.id, last.kind) == (report.step, "undo")
    assert [change.path for change in last.changes] == ["/workspace/file"]
    assert box.undo(first).changed == 0


def test_a_folder_stays_while_it_holds_later_work(box):
    made = box.run("mkdir -p src/deep other; touch src/first src/deep/file")
    sh(box, "echo later >src/later.txt")
    box.undo(made)
    assert names(box) == ["src"] and names(box, "src") == ["later.txt"]


@pytest.mark.needs_root
def test_make_builds_again_after_an_undo(box):
    sh(box, r"echo good >source; printf 'out: source\n\tcp source out\n' >Makefile")
    edit = box.run("echo bad >source")
    sh(box, "make")
    box.undo(edit)
    assert "up to date" not in sh(box, "make") and box.files.read("out") == "good\n"


def test_each_undo_goes_a_step_further_back_and_can_be_undone(box):
    for name in "abc":
        box.files.write(name, name)
        sh(box, "ls")
    box.undo()
    second = box.undo()
    assert names(box) == ["a"]
    box.undo(second.step)
    assert names(box) == ["a", "b"]
    box.undo()
    box.undo()
    assert names(box) == []
    with pytest.raises(errors.NotFound, match="no step to undo"):
        box.undo()


def test_paths_choose_the_step_and_its_part(box):
    sh(box, "echo 1 >a; echo 1 >b")
    sh(box, "echo 2 >a; echo 2 >b")
    sh(box, "echo 1 >c")
    box.undo(paths=["a"])
    assert sh(box, "cat a b c").split() == ["1", "2", "1"]
    box.undo(paths=["a"])
    assert names(box) == ["b", "c"]
    with pytest.raises(errors.NotFound, match="/workspace/typo"):
        box.undo(box.log("c")[0], paths=["typo"])


def test_a_conflict_changes_nothing_until_a_side_is_chosen(box):
    sh(box, "echo one >file")
    step = box.run("echo two >file; touch other")
    sh(box, "echo three >file")
    before, steps = state(box, "/workspace"), len(box.log())
    with pytest.raises(errors.Conflict, match="/workspace/file") as raised:
        box.undo(step)
    assert raised.value.paths == ["/workspace/file"] and len(box.log()) == steps
    assert state(box, "/workspace") == before
    markers = "<<<<<<< ours\nthree\n=======\none\n>>>>>>> theirs\n"
    for choice, text in [("ours", "three\n"), ("theirs", "one\n"), ("markers", markers)]:
        report = box.undo(step, on_conflict=choice)
        assert report.conflicts == ["/workspace/file"]
        assert (names(box), box.files.read("file")) == (["file"], text)
        box.undo(report.step)
    with pytest.raises(errors.InvalidArgument, match="mine"):
        box.undo(step, on_conflict="mine")


def test_an_undo_follows_a_file_that_moved(box):
    sh(box, "seq 9 >old")
    edit = box.run("echo edit >>old")
    move = box.run("mkdir src; mv old src/new")
    box.undo(edit)
    assert "edit" not in box.files.read("src/new")
    box.undo(move)
    assert names(box) == ["old"] and box.files.read("old") == sh(box, "seq 9")


@pytest.mark.needs_users
def test_undoing_the_latest_step_equals_restoring_it_but_for_times(box):
    bare = timeless(box)
    furnish = box.run(f"set -e\n{FURNISHINGS}", user="root")
    assert furnish.exit_code == 0, furnish.stderr
    furnished = timeless(box)
    for script in ["rm -rf /workspace/* /opt/*", "rm first", "ln plain also; echo x >>first"]:
        sh(box, script, user="root")
        box.undo()
        assert timeless(box) == furnished
    box.undo(furnish)
    assert timeless(box) == bare


def test_a_log_that_grows_in_the_background_hides_no_step(box):
    sh(box, "touch server.log; (while sleep 0.02; do echo >>server.log; done) &>/dev/null &")
    box.files.write("file", "mistake")
    size = box.files.stat("server.log").size
    wait_until(lambda: box.files.stat("server.log").size > size)
    box.undo()
    assert names(box) == ["server.log"]


def test_file_calls_during_a_command_outlive_its_undo(box):
    command = box.start("touch early; read; touch late", stdin=True)
    wait_until(lambda: box.files.exists("early"))
    box.files.write("mine", "kept")
    with pytest.raises(errors.Busy, match="still running"):
        box.undo(command.id)
    command.close_stdin()
    box.undo(command.wait())
    assert names(box) == ["mine"]


def test_commands_that_ran_beside_a_server_outlive_its_undo(box):
    server = box.start("touch early; read; touch late", stdin=True)
    wait_until(lambda: box.files.exists("early"))
    first, _ = box.run("touch first"), box.run("touch second")
    server.close_stdin()
    box.undo(server.wait())
    assert names(box) == ["first", "second"]
    box.undo(first)
    assert names(box) == ["second"]


def test_a_process_in_the_way_is_stopped_only_if_asked(box):
    made = box.run("mkdir folder")
    command = box.start("cd folder; touch /dev/shm/in; exec sleep 1000")
    wait_until(lambda: box.files.exists("/dev/shm/in"))
    with pytest.raises(errors.Busy, match="folder"):
        box.undo(made)
    box.undo(made, stop_processes=True)
    assert command.wait().exit_code != 0 and names(box) == []


def test_a_step_that_cannot_be_undone_says_why(server):
    with server.create() as box, server.create(track=True) as other:
        untracked = box.run("touch a")
        with pytest.raises(errors.NotFound, match="track"):
            box.undo()
        with pytest.raises(errors.InvalidArgument, match="not tracked"):
            box.undo(untracked)
        with pytest.raises(errors.NotFound, match="no step"):
            box.undo(other.run("touch b"))
        box.undo(box.run("touch c", track=True))
        assert names(box) == ["a"]


@pytest.mark.needs_root
def test_watching_a_busy_sandbox_takes_no_undo_away(start_server):
    server = start_server(config="[history]\nkeep_automatic = 4")
    box = server.create(track=True)
    first = box.run("echo 1 >file")
    box.run("setsid sh -c 'while echo >>busy; do sleep 0.01; done' >/dev/null 2>&1 &")
    wait_until(lambda: len(box.log()) > 12, "the looks at the log to add steps")
    as_recorded = f"/api/v1/sandboxes/{box.id}/log?as_recorded=true"
    assert server.call("GET", as_recorded).body == server.call("GET", as_recorded).body
    assert box.store.gc().snapshots_removed > 0
    fork = box.fork()
    box.undo(first)
    assert not box.files.exists("file")

    box.delete()
    fork.store.gc()
    fork.undo(first)
    assert not fork.files.exists("file")


@pytest.mark.needs_root
def test_the_id_of_a_named_snapshot_outlives_thinning(start_server):
    box = start_server(config="[history]\nkeep_automatic = 3").create(track=True)
    first, result = box.run("echo 1 >file"), box.run("echo 2 >file")
    named = box.store.name(result.before, "good")
    for number in range(8):
        sh(box, f"echo {number} >other")
    box.store.gc()
    with pytest.raises(errors.NotFound, match="too old"):
        box.undo(first)
    for snapshot in [result.before.id, "good"]:
        assert box.store.files(snapshot).read("file") == "1\n"
    box.store.delete(named)
    box.store.gc()
    with pytest.raises(errors.NotFound):
        box.restore(result.before.id)


@pytest.mark.needs_root
async def test_the_command_line_and_async_python(server, async_box, tmp_path):
    cli, box = Cli(server.env, tmp_path), async_box
    await box.run("echo 1 >a")
    step = await box.run("echo 2 >a; touch b")
    await box.run("echo 3 >a")
    assert b"--on-conflict" in cli("undo", box.id, step.step, status=1).stderr
    said = cli.text("undo", box.id, step.step, "--on-conflict", "ours")
    assert "conflict in /workspace/a" in said and not await box.files.exists("b")
    assert cli.json("undo", box.id)["changed"] == 1 and await box.files.read("a") == "2\n"

    async with box.fork() as fork:
        await fork.run("touch c d")
        cli("merge", box.id, fork.id, "c")
        report = await box.merge(fork)
    assert report.changed == 1 and await box.files.exists("d")
    await box.undo()
    assert await box.files.exists("c") and not await box.files.exists("d")

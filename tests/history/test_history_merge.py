"""Merges of forks and snapshots, and how each finds its base."""

import contextlib
import time

import pytest

from sandbank import errors
from support import wait_until
from support.data import names, sh

pytestmark = pytest.mark.without_root("subordinate", "single")

GIT = {f"GIT_{who}_{what}": "a@b" for who in ["AUTHOR", "COMMITTER"] for what in ["NAME", "EMAIL"]}


@pytest.fixture
def box(server):
    with server.create(env=GIT) as box:
        sh(box, "seq 30 >file")
        yield box


@pytest.fixture
def fork():
    with contextlib.ExitStack() as made:
        yield lambda box, **options: made.enter_context(box.fork(**options))


def edit(box, line, text):
    sh(box, f"sed -i '{line}s/.*/{text}/' file")


def words(box):
    return [line for line in box.files.read("file").split() if not line.isdigit()]


def test_lines_modes_links_and_removals_come_together(box, fork):
    sh(box, "echo x >gone; echo x >mode; printf 'a\\0' >binary; ln -s a link; echo x >kind")
    other, start = fork(box), time.time()
    edit(box, 1, "ours")
    edit(other, 20, "theirs")
    sh(box, "echo y >mode")
    sh(other, "rm gone kind; chmod 755 mode; printf 'b\\0' >binary; ln -sf b link; mkdir kind")
    sh(other, "echo old >new; ln new same; touch -d 2001-01-01 new")
    report = box.merge(other)
    assert words(box) == ["ours", "theirs"] and words(other) == ["theirs"]
    assert names(box) == ["binary", "file", "kind", "link", "mode", "new", "same"]
    found = sh(box, "./mode 2>&1 || :; readlink link; head -c1 binary; stat -c ' %h' new; ls kind")
    assert found.endswith("y: command not found\nb\nb 2\n")
    assert box.files.stat("new").modified.timestamp() >= start
    assert (report.changed, report.kept) == (8, [])
    assert [step.id for step in box.log() if step.kind == "merge"] == [report.step]
    box.restore(report.before)
    assert words(box) == ["ours"]
    assert box.merge(other).changed == 8


def test_every_conflict_is_named_and_nothing_changes(box, fork):
    sh(box, "printf 'a\\0' >binary; ln -s a link; echo 1 >gone; echo 2 >mode; echo 3 >moved")
    other = fork(box)
    script = "printf '{0}\\0' >binary; ln -sf {0} link; chmod 7{0}0 mode; mv moved moved{0}; "
    sh(box, script.format(1) + "rm gone; mkdir kind; echo 1 >both")
    sh(other, script.format(2) + "echo edit >gone; touch kind clean; echo 2 >both")
    before = box.snapshot()
    with pytest.raises(errors.Conflict) as raised:
        box.merge(other)
    conflicts = ["binary", "both", "gone", "kind", "link", "mode", "moved"]
    assert raised.value.paths == [f"/workspace/{name}" for name in conflicts]
    assert box.diff(before) == []
    assert box.merge(other, on_conflict="theirs").conflicts == raised.value.paths
    look = "stat -c '%N %a %F' *; cat binary both gone"
    assert sh(box, look) == sh(other, look)


def test_merging_again_brings_only_what_is_new(box, fork):
    other = fork(box)
    sh(other, "touch unwanted")
    edit(other, 1, "first")
    box.merge(other)
    sh(box, "rm unwanted")
    assert box.merge(other).changed == 0
    edit(other, 1, "second")
    edit(box, 10, "ours")
    box.merge(other)
    assert words(box) == ["second", "ours"] and names(box) == ["file"]
    edit(box, 1, "third")
    other.merge(box)
    assert words(other) == ["third", "ours"] and names(other) == ["file"]
    assert box.merge(other).changed == box.merge(box).changed == 0


def test_a_merge_that_is_undone_can_be_made_again(box, fork):
    other = fork(box)
    edit(other, 1, "theirs")
    box.merge(other)
    edit(box, 10, "ours")
    box.undo()
    assert words(box) == ["ours"]
    box.merge(other)
    assert words(box) == ["theirs", "ours"]
    box.undo(box.undo().step)
    edit(other, 1, "again")
    box.merge(other)
    assert words(box) == ["again", "ours"]


def test_a_merge_of_some_paths_is_the_base_for_those_alone(box, fork):
    other = fork(box)
    sh(other, "touch rest")
    for text in ["first", "second"]:
        edit(other, 1, text)
        box.merge(other, paths=["file"])
        assert words(box) == [text] and names(box) == ["file"]
    edit(other, 1, "third")
    box.merge(other)
    assert words(box) == ["third"] and names(box) == ["file", "rest"]
    with pytest.raises(errors.NotFound, match="typo"):
        box.merge(other, paths=["typo"])


def test_siblings_forks_of_forks_and_crossed_merges(box, fork):
    left, right = fork(box), fork(box)
    edit(left, 1, "left")
    below = fork(left)
    edit(below, 1, "below")
    edit(right, 10, "right")
    box.merge(left)
    left.delete()
    box.merge(below)
    assert words(box) == ["below"]

    ours, theirs = box.snapshot(), right.snapshot()
    box.merge(theirs)
    right.merge(ours)
    box.store.delete(theirs)
    edit(right, 1, "1")
    edit(right, 10, "changed")
    box.merge(right)
    assert words(box) == ["changed"]


def test_a_snapshot_that_a_restore_left_behind_merges_back(box):
    start = box.snapshot()
    edit(box, 1, "abandoned")
    box.snapshot("attempt")
    box.restore(start)
    edit(box, 10, "later")
    box.merge("attempt")
    assert words(box) == ["abandoned", "later"]
    assert box.merge(start).changed == 0
    with pytest.raises(errors.NotFound, match="nobody"):
        box.merge("nobody")


def test_with_no_shared_snapshot_the_base_is_the_image(server, box):
    with server.create() as stranger:
        sh(stranger, "seq 30 >file; touch theirs")
        box.merge(stranger)
        assert names(box) == ["file", "theirs"]
        edit(stranger, 1, "new")
        box.merge(stranger)
        assert words(box) == ["new"]
    with pytest.raises(errors.SandboxGone):
        box.merge(stranger)


def test_an_edit_follows_a_rename_on_either_side(box, fork):
    sh(box, "mkdir pkg; echo same | tee pkg/a >pkg/b")
    other = fork(box)
    sh(box, "mv pkg lib; echo ours >>file")
    sh(other, "echo theirs >>pkg/b; mv file renamed")
    box.merge(other)
    assert names(box) == ["lib", "renamed"]
    assert sh(box, "cat lib/a lib/b; tail -1 renamed").split() == ["same", "same", "theirs", "ours"]


def test_noise_never_blocks_a_merge(box, fork):
    sh(box, "echo /out/ >.gitignore; mkdir out __pycache__ ~/.cache")
    noise = ["/home/user/.cache/a", "/tmp/a", "/workspace/__pycache__/a.pyc"]
    noise += ["/workspace/out/app", "/workspace/test.log"]
    other = fork(box)
    sh(box, f"echo ours | tee {' '.join(noise)}")
    sh(other, f"echo theirs | tee {' '.join(noise)} out/new")
    report = box.merge(other, on_conflict="theirs")
    assert (report.kept, report.conflicts) == (noise, [])
    assert sh(box, f"cat {' '.join(noise)} out/new").split() == ["ours"] * 5 + ["theirs"]


@pytest.mark.parametrize("then", ["true", "git gc -q --prune=now"])
def test_two_forks_that_committed_merge_to_a_sound_repository(box, fork, then):
    sh(box, "git init -qb main; git add .; git commit -qm base")
    left, right = fork(box), fork(box)
    for one, line, text in [(left, 1, "left"), (right, 20, "right")]:
        edit(one, line, text)
        sh(one, f"git commit -qam {text}; git branch topic/{text}; {then}")
    sh(box, "touch file; git status")
    box.merge(left)
    assert sh(box, "git status -s; git log --format=%s").split() == ["left", "base"]

    report, theirs = box.merge(right), f"refs/sandbank/{right.id}/heads/main"
    assert f"/workspace/.git/{theirs}" in report.refs and "/workspace/.git/index" in report.kept
    assert sh(box, "git fsck --full --strict 2>&1") == "" and words(box) == ["left", "right"]
    assert sh(box, f"git show -s --format=%s main {theirs}").split() == ["left", "right"]
    assert sh(box, "git rev-parse topic/right") == sh(right, "git rev-parse HEAD")

    sh(right, "git commit -q --allow-empty -m more")
    box.merge(right)
    sh(box, f"git reset -q --hard; git merge -q {theirs}; git fsck --full")
    assert "more" in sh(box, "git log --format=%s") and words(box) == ["left", "right"]


def test_undoing_an_old_commit_keeps_the_repository_sound(box):
    made = box.run("git init -q; git add .; git commit -qm one", track=True)
    second = box.run("echo 2 >two; git add .; git commit -qm two", track=True)
    sh(box, "git commit -q --allow-empty -m three")
    for step in [second, made]:
        assert box.undo(step).kept
        assert sh(box, "git fsck 2>&1; git log --format=%s").split() == ["three", "two", "one"]
    assert not box.files.exists("two")


@pytest.mark.needs_root
def test_undoing_a_git_add_leaves_the_objects_of_an_index_that_stays(box):
    sh(box, "git init -q; git add .; git commit -qm first")
    added = box.run("echo new >new; git add new", track=True)
    sh(box, "touch -d 2001-01-01 file; git status")
    assert box.undo(added).kept == ["/workspace/.git/index"]
    sh(box, "test ! -e new && git fsck --full")


def sql(box, statement, end="db.close()"):
    script = f"import os, sqlite3; db = sqlite3.connect('db'); db.executescript('{statement}')"
    rows = "print(*[row[0] for row in db.execute('select * from t')], flush=True)"
    return sh(box, f'python3 -c "{script}; {rows}; {end}"').split()


@pytest.mark.parametrize("journal_is", ["ours", "theirs"])
def test_a_database_never_meets_the_other_sides_journal(box, fork, journal_is):
    sql(box, "pragma journal_mode = wal; create table t(x)")
    other = fork(box)
    for side, name, row in [(box, "ours", 1), (other, "theirs", 2)]:
        end = "os._exit(0)" if name == journal_is else "db.close()"
        sql(side, f"insert into t values ({row})", end)
    with pytest.raises(errors.Conflict) as raised:
        box.merge(other)
    assert raised.value.paths == ["/workspace/db"]
    for choice, rows in [("ours", ["1"]), ("theirs", ["2"])]:
        merged = fork(box)
        merged.merge(other, on_conflict=choice)
        assert sql(merged, "") == rows


def test_reading_a_database_is_no_change_to_it(box, fork):
    sql(box, "pragma journal_mode = wal; create table t(x)")
    other = fork(box)
    sql(box, "", "os._exit(0)")
    sql(other, "insert into t values (2)", "os._exit(0)")
    box.merge(other)
    assert sql(box, "") == ["2"]


def test_what_was_compiled_without_our_edits_is_built_again(box, fork):
    sh(box, r"printf 'app: file\n\tcat /bin/true file >app\n' >Makefile; echo app >.gitignore")
    other = fork(box)
    edit(box, 30, "ours")
    sh(other, "make")
    box.merge(other)
    assert sh(box, "make -s; tail -c5 app") == "ours\n"
    edit(box, 30, "more")
    box.undo(box.run("make", track=True))
    assert sh(box, "make -s; tail -c5 app") == "more\n"


def test_what_a_snapshot_left_out_is_not_taken_for_removed(box, fork):
    sh(box, "mkdir data; touch data/file")
    other = fork(box)
    edit(other, 1, "theirs")
    box.merge(other.snapshot(exclude=["data"]))
    assert words(box) == ["theirs"] and names(box, "data") == ["file"]


@pytest.mark.needs_root
def test_bases_outlive_thinning_and_a_restart(start_server):
    config = "[history]\nkeep_automatic = 1"
    server = start_server(config=config)
    box = server.create(track=True)
    sh(box, "seq 30 >file")
    other = box.fork()
    for text in ["first", "second", "third"]:
        edit(other, 1, text)
        box.merge(other)
        for one in [box, other] * 2:
            sh(one, "date +%N >/tmp/now")
        server.stop()
        server = start_server(
            config=config, data_dir=server.data_dir, key=server.key, port=server.port
        )
        assert box.store.gc().snapshots_removed
        assert words(box) == [text]
    other.purge()
    assert words(box) == ["third"] and box.store.verify().ok


@pytest.mark.needs_root
def test_another_server_of_a_shared_store_keeps_the_base(start_server, tmp_path):
    config = f'store = "{tmp_path}/store"\n[history]\nautomatic_max_age = "1s"'
    box, neighbour = (start_server(config=config).create() for _ in range(2))
    sh(box, "seq 30 >file")
    other = box.fork()
    edit(other, 1, "first")
    box.merge(other)
    edit(box, 10, "ours")
    latest = box.run("true", track=True).after
    wait_until(lambda: neighbour.store.gc() and latest not in neighbour.store.list(all=True))
    edit(other, 1, "second")
    box.merge(other)
    assert words(box) == ["second", "ours"]
    for one in [box, other]:
        one.delete()
    assert not list((tmp_path / "store/holds").iterdir())


@pytest.mark.needs_root
def test_no_tenant_merges_what_is_anothers(start_server):
    server = start_server()
    ann, bob = (server.tenant(name) for name in ["ann", "bob"])
    hers, his = ann.create(name="work"), bob.create()
    for stranger in [his, server.create()]:
        with pytest.raises(errors.SandboxGone):
            stranger.merge(hers)
        for sides in [(hers, stranger), (stranger, hers)]:
            with pytest.raises(errors.SandboxGone):
                stranger.store.diff(*sides)
        for other in ["work", hers.snapshot()]:
            with pytest.raises(errors.NotFound):
                stranger.merge(other)
    sh(hers.fork(name="idea"), "touch file")
    assert hers.merge("idea").changed == 1

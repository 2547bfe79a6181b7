"""A large, idle sandbox's first fork copies nothing, and neither side can tell."""

import random
import shutil
import time

import pytest

from sandbank import Sandbox, errors
from support import wait_until
from support.data import sh
from support.history import FURNISHINGS, as_root, compared, kinds, state
from support.random_changes import TOPS, change

LARGE = "mkdir /var/many; cd /var/many; touch {1..2000}"
# Sealing takes no moved folder of the image, and no socket.
SEALABLE = FURNISHINGS.replace("mv /usr/share/misc /opt/misc", "mkdir /opt/misc")
BOOT = "cat /proc/sys/kernel/random/boot_id"


def is_sealed(server, box):
    return not (server.data_dir / "sandboxes" / box.id / "upper/fs/var/many").exists()


def restart(start_server, server, *boxes):
    server = start_server(data_dir=server.data_dir)
    return server, *(Sandbox.connect(box.id, **server.access) for box in boxes)


def test_both_sides_have_the_same_files_and_go_their_own_ways(start_server):
    server = start_server()
    box = server.create(track=True)
    as_root(box, SEALABLE + LARGE)
    then, info = state(box), box.info()
    [inode] = [path.stat().st_ino for path in server.data_dir.glob("sandboxes/*/upper/fs/*/plain")]
    fork = box.fork()
    assert [path.stat().st_ino for path in server.data_dir.glob("layers/*/fs/*/plain")] == [inode]
    assert state(box) == state(fork) == then and box.info() == info

    edit = box.run("echo mine >>first", user="root")
    names = ["/workspace/first", "/workspace/deep/second", "/opt/third"]
    assert kinds(edit.changes) == dict.fromkeys(names, "modified")
    as_root(fork, "echo theirs >>plain; rm -r deep/er")
    assert fork.files.read("/opt/third") == "linked\n" and box.files.read("plain") == "text\n"
    box.merge(fork)
    box.undo(edit)
    assert box.files.read("plain") == "text\ntheirs\n" and box.files.read("first") == "linked\n"
    assert "unexplained" not in [step.kind for step in box.log()]

    # Its layer is only a cache, and its hold outlasts the snapshot.
    now = state(box)
    fork.delete()
    for snapshot in box.store.list(all=True):
        box.store.delete(snapshot)
    box.store.gc()
    server.stop()
    shutil.rmtree(server.data_dir / "layers")
    server, box = restart(start_server, server, box)
    assert state(box) == state(box.fork()) == now
    assert len(box.files.list("/var/many")) == 2000
    for one in Sandbox.list(**server.access):
        Sandbox.connect(one.id, **server.access).delete()
    assert list((server.data_dir / "store/holds").iterdir()) == []


def test_a_server_that_is_killed_before_the_folder_moves_loses_nothing(start_server):
    server = start_server()
    box = server.create()
    as_root(box, SEALABLE + LARGE)
    then = state(box)
    box.fork().delete()
    server.kill()
    [layer] = (server.data_dir / "layers").iterdir()
    (upper := server.data_dir / "sandboxes" / box.id / "upper").mkdir()
    (layer / "fs").rename(upper / "fs")
    shutil.rmtree(layer)
    server, box = restart(start_server, server, box)
    assert state(box) == state(box.fork()) == then


def test_a_database_from_before_the_seal_can_be_put_back(start_server, tmp_path):
    server = start_server()
    box = server.create()
    as_root(box, SEALABLE + LARGE)
    server.stop()
    shutil.copy(server.data_dir / "state.db", tmp_path)
    server, box = restart(start_server, server, box)
    sh(box, "echo before >new")
    box.fork().delete()
    assert is_sealed(server, box)
    sh(box, "echo after >>new; rm plain")
    now = state(box)
    server.stop()
    (server.data_dir / "state.db-wal").unlink(missing_ok=True)
    shutil.copy(tmp_path / "state.db", server.data_dir)
    note = server.data_dir / "sandboxes" / box.id / "sealed"
    text = note.read_text()
    note.write_text('{"version": 2, "snapshot": []}')
    with pytest.raises(RuntimeError, match="sealed is in format version 2"):
        start_server(data_dir=server.data_dir)
    note.write_text(text)
    server, box = restart(start_server, server, box)
    assert state(box) == now and len(box.files.list("/var/many")) == 2000


def test_a_sealed_layer_outlasts_a_restart_before_its_first_use(start_server):
    server = start_server(config='[history]\nlayer_cache = "1 B"')
    box = server.create()
    as_root(box, LARGE)
    box.fork().delete()
    [layer] = (server.data_dir / "layers").iterdir()
    server.stop()
    server = start_server(config='[history]\nlayer_cache = "1 B"', data_dir=server.data_dir)
    Sandbox.connect(box.id, **server.access).store.gc()
    assert (layer / "fs/var/many").exists()


def test_random_changes_before_and_after_agree_with_the_tree(server):
    rng = random.Random(0)
    with server.create() as first, first.fork() as box:
        as_root(box, LARGE)
        sh(box, "mkdir -p {x,y}/{x,y}; echo 0 | tee {x,y}/{z,x/x,y/z}; ln x/z z; ln y/z y/x/y")
        for round in range(3):
            then, before = state(box, *TOPS), box.snapshot()
            for _ in range(15):
                change(box, rng, then)
            now = state(box, *TOPS)
            assert kinds(box.diff(before)) == compared(then, now), round
            with box.fork() as fork:
                assert state(fork, *TOPS) == state(box, *TOPS) == now, round
            assert is_sealed(server, box)


def test_nothing_is_sealed_while_that_could_be_noticed(server, box):
    def forks_in_place():
        sh(box, "echo >>edited")
        box.fork().delete()
        return not is_sealed(server, box) and sh(box, BOOT) == boot

    as_root(box, LARGE)
    boot = sh(box, BOOT)
    queue = 'python3 -c "import ctypes; ctypes.CDLL(None).mq_{}"'
    for leave, clear in [
        ("touch /dev/shm/kept", "rm /dev/shm/kept"),
        ("touch /dev/kept", "rm /dev/kept"),
        ("ipcmk --semaphore 1", "ipcrm --all"),
        (queue.format("open(b'/q', 0o102, 0o600, None)"), queue.format("unlink(b'/q')")),
        ("mv /usr/share/misc /opt/misc", "rm -r /opt/misc"),
    ]:
        as_root(box, leave)
        assert forks_in_place(), leave
        as_root(box, clear)
    command = box.start("sleep 600")
    assert forks_in_place()
    command.kill()
    with box.files.open("unfinished", "wb") as file:
        file.write(bytes(1 << 20))
        wait_until(server.staged_files, "the write to begin")
        assert forks_in_place()
    wait_until(lambda: not forks_in_place(), "the sandbox to be sealed")
    assert is_sealed(server, box)


def test_a_watch_goes_on_through_a_fork(server, box):
    as_root(box, LARGE)
    with box.files.watch(".") as watch:
        box.fork().delete()
        sh(box, "touch seen")
        assert next(iter(watch)).path.endswith("seen")


def test_a_seal_that_fails_leaves_the_original_as_it_was(start_server):
    server = start_server()
    box = server.create()
    as_root(box, LARGE + "; echo mine >/workspace/gone")
    # Where no layer can be made, the fork fails too.
    layers = server.data_dir / "layers"
    layers.rmdir()
    layers.touch()
    with pytest.raises(errors.SandbankError):
        box.fork()
    assert sh(box, "cat gone; rm gone") == "mine\n"
    wait_until(lambda: not any((server.data_dir / "store/holds").iterdir()), "the holds to go")
    layers.unlink()
    layers.mkdir()
    assert state(box.fork()) == state(box) and is_sealed(server, box)
    assert not box.files.exists("gone")


def test_a_fork_stores_again_what_the_store_has_lost(start_server):
    server = start_server()
    box = server.create(track=True)
    as_root(box, LARGE + "; echo mine >/workspace/kept")
    # So that the last snapshot plainly still serves.
    time.sleep(0.025)
    box.run("true")
    box.run("true")
    for pack in (server.data_dir / "store/packs").rglob("*"):
        if pack.is_file():
            pack.unlink()
    assert box.fork().files.read("kept") == "mine\n"
    assert box.store.files(box.snapshot()).read("kept") == "mine\n"


def test_a_prune_removes_what_a_sealed_folder_replaced(start_server):
    server = start_server()
    first = server.create()
    sh(first, "mkdir d; echo hush >d/secret; echo shown >kept")
    box = first.fork()
    as_root(box, "rm -r d; mkdir d; echo new >d/new; " + LARGE)
    fork = box.fork()
    assert is_sealed(server, box)
    first.delete()
    box.delete()
    for snapshot in fork.store.list(all=True):
        fork.store.delete(snapshot)
    fork.store.prune()
    assert list(server.data_dir.glob("layers/*/fs/workspace/d/secret")) == []
    assert sh(fork, "cat kept d/*") == "shown\nnew\n"

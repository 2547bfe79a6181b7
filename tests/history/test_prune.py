"""After a prune, no byte of a deleted sandbox's files is anywhere in the data folder."""

import asyncio
import io
import os
import secrets
import struct
import subprocess

import pytest

from sandbank import AsyncStore, Store, errors
from support.cli import Cli
from support.data import MIB, noise, sh
from support.history import state
from support.waiting import wait_until


def unpacked(pack):
    """The content of a pack's compressed blobs, after docs/internals/format.md."""
    (length,) = struct.unpack_from("<I", pack, len(pack) - 48)
    frames, offset = b"", 0
    for stored, size in struct.iter_unpack("<32xII", pack[-48 - length : -48]):
        frames += pack[offset : offset + stored] if stored < size else b""
        offset += stored
    return frames and subprocess.check_output(["zstd", "-dc"], input=frames)


def places(server, secret):
    """The entries of the data folder below which some file has `secret`. Images never do."""
    found = set()
    for top in server.data_dir.iterdir():
        for path in [top] if top.name == "images" else [top, *top.rglob("*")]:
            if not path.is_symlink() and path.is_file():
                content = path.read_bytes()
                content += unpacked(content) if content.endswith(b"sandpack") else b""
                found |= {top.name} if secret.encode() in content else set()
    return found


def plant(box, path=".env"):
    """It compresses well, so that a pack does not show it as it is."""
    secret = secrets.token_hex(8) * 4
    box.files.write(path, f"KEY={secret}\n" * 100)
    return secret


def kept(report):
    return {one.id for one in report.kept}


@pytest.fixture
def host(start_server):
    return start_server()


@pytest.fixture
def store(host):
    return Store(**host.access)


def test_a_run_says_how_to_remove_its_snapshots_and_that_leaves_nothing(host, store, tmp_path):
    cli, secret = Cli(host.env, tmp_path), secrets.token_hex(16)
    (tmp_path / "notes").write_text(secret * 50)
    said = cli("run", "--copy", ".", "-e", f"KEY={secret}", "echo", secret * 500).stderr.decode()
    assert "kept for 7 days" in said and "store" in places(host, secret)
    assert "kept" not in cli.text(*said.rpartition("sandbank ")[2].split())
    assert not places(host, secret) and store.list(all=True) == []
    assert b"no sandbox" in cli("rm", "--purge", "sb0000000000000000", status=1).stderr


def test_a_pack_that_is_mostly_live_loses_its_dead_chunks(host, store):
    box, live, content = host.create(), host.create(), noise(2 * MIB)
    box.files.write("shared", content)
    secret = plant(box)
    box.fork().delete()
    live.files.write("shared", content)
    live.run("true", track=True)
    own = store.list(sandbox=live.id, all=True)
    box.delete()
    store.gc()
    assert places(host, secret) >= {"store", "layers"}

    report = store.prune()
    assert (report.snapshots_removed, report.kept) == (1, [])
    assert not places(host, secret) and store.list(all=True) == own
    assert (
        store.files(own[-1]).read("shared", encoding=None) == content
        and not store.verify().problems
    )


def test_a_named_snapshot_and_a_live_fork_stay_and_are_named(host, store, tmp_path):
    box = host.create(name="first")
    secret = plant(box)
    named, fork = box.snapshot(name="keep"), box.fork()
    restored = host.create()
    restored.restore(named)
    assert kept(store.purge("first")) == {named.id, fork.id, restored.id}
    assert secret in fork.files.read(".env") and secret in store.files("keep").read(".env")
    assert f"kept the snapshot {named.id} (keep)" in Cli(host.env, tmp_path).text("prune")

    store.delete(named)
    fork.delete()
    restored.delete()
    assert asyncio.run(AsyncStore(**host.access).prune()).kept == []
    assert not places(host, secret)


def test_the_purge_of_a_fork_names_what_its_deleted_original_left(host, store):
    box = host.create()
    secret, fork = plant(box), box.fork()
    assert kept(box.purge()) == {fork.id}
    assert kept(fork.purge()) == {box.id}
    assert store.purge(box.id).kept == [] and not places(host, secret)


def test_a_layer_under_a_live_one_loses_what_that_hides(host, store, start_server):
    box, tar = host.create(), io.BytesIO()
    hidden = [plant(box, path) for path in ["gone", "d/edited", "e/deep/f", "to-folder", "linked"]]
    sh(box, "echo stays >d/stays; ln d/stays d/twin; ln linked d/link")
    first = box.snapshot()
    store.export_tar(first, tar)
    host.create(snapshot=first).delete()
    sh(box, "rm -r gone e to-folder linked d/link d/twin; echo new >d/edited; mkdir to-folder")
    fork = box.fork()
    before = state(fork, "/workspace")
    store.delete(first)
    assert all("layers" in places(host, secret) for secret in hidden)

    assert kept(box.purge()) == {fork.id}
    assert not any(places(host, secret) for secret in hidden)
    assert state(fork, "/workspace") == before
    host.stop()
    host = start_server(data_dir=host.data_dir, key=host.key, port=host.port)
    assert state(fork, "/workspace") == before
    # The same files again must not get the layer that has lost some.
    again = host.create(snapshot=store.import_tar(io.BytesIO(tar.getvalue())))
    assert hidden[0] in again.files.read("gone")


def test_a_shared_store_keeps_another_servers_snapshots(start_server, minio):
    one, other = (start_server(config=minio.config("pruned")) for _ in range(2))
    theirs, box = other.create(), one.create()
    theirs.run("echo theirs >f", track=True)
    secret = plant(box)
    box.fork().delete()
    assert "store-cache" in places(one, secret)
    box.delete()
    one.stop()
    one = start_server(config=minio.config("pruned"), data_dir=one.data_dir)

    store = Store(**one.access)
    before = store.list(sandbox=theirs.id, all=True)
    assert kept(store.purge(theirs.id)) == kept(store.prune()) == {theirs.id}
    assert store.list(all=True) == before and store.files(before[-1]).read("f") == "theirs\n"
    assert not places(one, secret) and not list((one.data_dir / "deleted").iterdir())


def test_each_key_prunes_only_its_own(host, store):
    ann, bob = host.tenant("ann"), host.tenant("bob")
    with ann.create() as box:
        secret = plant(box)
        box.run("true", track=True)
    with pytest.raises(errors.SandboxGone):
        Store(**bob.access).purge(box.id)
    assert Store(**bob.access).prune().kept == [] and kept(store.prune()) == {"ann"}
    assert places(host, secret)
    assert box.purge().snapshots_removed and not places(host, secret)


@pytest.mark.parametrize("how", ["gc", "hourly"])
def test_layers_go_with_their_snapshots(host, store, start_server, how):
    with host.create() as box:
        secret = plant(box)
        box.fork().delete()
    for snapshot in store.list(all=True):
        store.delete(snapshot)
    assert "layers" in places(host, secret)
    if how == "gc":
        store.gc()
    else:
        host.stop()
        os.utime(host.data_dir / "last-retention", (0, 0))
        host = start_server(data_dir=host.data_dir)
    wait_until(lambda: not os.listdir(host.data_dir / "layers"), "the layer to go")

"""A sandbox that starts from a snapshot has the network rules that it was taken under."""

import io
import secrets

import pytest
from vercel.sandbox import NetworkPolicy, SnapshotSource

from sandbank import Network, Sandbox, Store
from support.cli import Cli
from support.vercel import Project

OPEN, OFF, LISTED = (True, None, []), (False, None, []), (True, ["a.test"], ["b.test"])


def rules(box):
    info = box.network()
    return info.enabled, info.allow and list(info.allow), list(info.deny)


@pytest.fixture
def started(server):
    def started(**options):
        with server.create(**options) as box:
            return rules(box)

    return started


@pytest.fixture
def closed(box):
    box.set_network(False)
    return box.snapshot()


def test_the_rules_go_wherever_the_snapshot_does(server, box, closed, started):
    store, name, tar = Store(**server.access), secrets.token_hex(4), io.BytesIO()
    assert not store.name(closed, name).network.enabled
    store.export_tar(closed, tar)
    assert started(snapshot=closed) == started(image=name) == OFF
    assert started(snapshot=store.import_tar(io.BytesIO(tar.getvalue()))) == OFF
    assert started(snapshot=closed, network=True) == OPEN

    box.set_network(True)
    box.restore(closed)
    assert rules(box) == started(snapshot=box.snapshot()) == OPEN
    with box.fork(snapshot=closed) as old, box.fork() as new:
        assert (rules(old), rules(new)) == (OFF, OPEN)


def test_an_automatic_snapshot_does_not_serve_again_under_other_rules(server, box, started):
    box.fork().delete()
    box.set_network(False)
    box.fork().delete()
    assert started(snapshot=Store(**server.access).list(sandbox=box.id, all=True)[-1]) == OFF


def test_a_deny_adds_to_the_snapshots_rules(server, box, tmp_path):
    box.set_network(Network(allow=["a.test"]))
    snapshot, cli = box.snapshot().id, Cli(server.env, tmp_path)
    for options, expected in [(["--deny", "b.test"], LISTED), (["--network"], OPEN)]:
        made = Sandbox.connect(
            cli.text("create", "--snapshot", snapshot, *options), **server.access
        )
        assert rules(made) == expected
        made.delete()
    with server.create(snapshot=snapshot, network=Network(deny=["b.test"])) as made:
        assert rules(made) == LISTED


def test_a_deny_does_not_turn_the_network_on(server, closed, started, tmp_path):
    assert started(snapshot=closed, network=Network(deny=["b.test"])) == (False, None, ["b.test"])
    options = ["--snapshot", closed.id, "--network", "--deny", "b.test"]
    made = Sandbox.connect(Cli(server.env, tmp_path).text("create", *options), **server.access)
    assert rules(made) == (True, None, ["b.test"])
    made.delete()


def test_through_e2bs_sdks(server, e2b, make_sbx, native):
    template = make_sbx(allow_internet_access=False).create_snapshot().snapshot_id
    sbx = make_sbx(template)
    assert (rules(native(sbx)), sbx.get_info().allow_internet_access) == (OFF, False)
    assert rules(native(make_sbx(template, allow_internet_access=True))) == OPEN
    for id in [
        e2b.old_python(f"import e2b; print(e2b.Sandbox.create({template!r}).sandbox_id)"),
        e2b.javascript(
            "import {Sandbox} from 'e2b';"
            f"console.log((await Sandbox.create({template!r})).sandboxId)"
        ),
    ]:
        made = Sandbox.connect(id.strip(), **server.access)
        assert rules(made) == OFF
        made.delete()


def test_through_vercels_sdk(server, closed):
    source = SnapshotSource(snapshot_id=closed.id)
    with Project(server).tidy_client() as client:
        box = client.create_sandbox(source=source)
        assert box.network_policy.mode == "deny-all"
        assert rules(Sandbox.connect(box.name, **server.access)) == OFF
        box = client.create_sandbox(source=source, network_policy=NetworkPolicy.allow_all())
        assert rules(Sandbox.connect(box.name, **server.access)) == OPEN

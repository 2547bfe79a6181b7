"""Names, creates, deletes and shutdowns that overlap, and the shape of the engine."""

# ruff: noqa: F811

import graphlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbank import Sandbox, errors
from support import CHECKOUT, wait_until
from support.data import sh
from support.host import assert_nothing_is_left, descendants
from support.mounted import DATA, gate, stored  # noqa: F401
from support.vercel import Project

ENGINE = CHECKOUT / "crates/engine/src"


def figure(server, name):
    text = server.call("GET", "/metrics").body.decode()
    return int(re.search(rf"^sandbank_{name} (\d+)$", text, re.M)[1])


def connect(server, name):
    try:
        return Sandbox.connect(name, **server.access)
    except errors.SandboxGone:
        return None


def test_a_connect_by_name_waits_for_the_create(start_server, stored):
    server = start_server()
    mounts = {f"/mnt/m{number}": stored.mount() for number in range(40)}
    with ThreadPoolExecutor() as threads:
        creating = threads.submit(server.create, name="a", mounts=mounts)
        second = wait_until(lambda: connect(server, "a"))
        second.files.write("/mnt/m39/note", "in the bucket")
        assert creating.result().id == second.id
    assert len(second.mounts()) == 40
    second.flush()
    assert stored.get("note") == b"in the bucket"


def test_a_create_that_a_kill_cuts_short_leaves_no_sandbox(start_server):
    server = start_server()
    with server.create() as box:
        box.files.write("note", "")
        template = box.snapshot().id
    body = {"projectId": "p", "source": {"type": "snapshot", "snapshotId": template}}
    with ThreadPoolExecutor(8) as threads:
        for number in range(24):
            asked = {**body, "name": f"n{number}", "ports": [3000]}
            threads.submit(server.call, "POST", "/vercel/v3/sandboxes", asked)
        wait_until(lambda: len(Sandbox.list(**server.access)) >= 4, "some creates to end")
        server.kill()
    again = start_server(data_dir=server.data_dir)
    for one in Sandbox.list(**again.access):
        assert Sandbox.connect(one.id, **again.access).files.exists("/vercel/sandbox")


def test_a_tenants_deletion_takes_what_it_is_creating(start_server, stored, minio):
    server = start_server(config=f'[buckets]\nallowed_endpoints = ["{minio.url}"]')
    ann = server.tenant("ann")
    mounts = {f"/mnt/m{number}": stored.mount() for number in range(40)}
    with ThreadPoolExecutor() as threads:
        threads.submit(ann.create, mounts=mounts)
        wait_until(lambda: list(server.data_dir.glob("sandboxes/*")), "the create to begin")
        assert server.call("DELETE", "/api/v1/tenants/ann").status == 200
    assert Sandbox.list(**server.tenant("ann").access) == []


def test_a_name_is_held_until_its_delete_has_ended(start_server, stored, gate):
    server = start_server()
    box = server.create(name="a", mounts={DATA: stored.mount(gate.url)})
    stall = gate.fail("PUT", kind="hold")
    sh(box, f"echo unsent > {DATA}/file")
    stall.wait()
    operation = {"Authorization": f"Bearer {server.key}", "Sandbank-Operation": "deleting-a"}
    with ThreadPoolExecutor() as threads:
        deleting = threads.submit(server.call, "DELETE", "/api/v1/sandboxes/a", None, operation)
        wait_until(lambda: not Sandbox.list(**server.access), "the delete to begin")
        with pytest.raises(errors.AlreadyExists, match="still being deleted"):
            server.create(name="a")
        server.call("POST", "/api/v1/operations/deleting-a/cancel")
        assert deleting.result().status != 200
    assert [one.id for one in Sandbox.list(**server.access)] == [box.id]
    stall.end()
    box.delete()
    assert stored.get("file") == b"unsent\n"
    assert server.create(name="a").id != box.id


def test_the_name_of_an_expired_sandbox_is_free(server):
    old = server.create(name="short-lived", timeout=0.05)
    wait_until(lambda: not connect(server, "short-lived"))
    with server.create(name="short-lived") as new:
        assert new.id != old.id


def test_a_shutdown_ends_while_sandboxes_time_out(start_server):
    # Ending many spares takes long enough for deadlines to pass in the middle of the shutdown.
    server = start_server(config="spare_sandboxes = 30")
    boxes = [server.create() for _ in range(60)]
    wait_until(lambda: figure(server, "spare_sandboxes") == 30, "the spares to start")
    processes, start = descendants(server.pid), time.monotonic()
    for number, box in enumerate(boxes):
        box.set_timeout(max(0.01, start + 0.5 + number / 30 - time.monotonic()))
    wait_until(lambda: len(Sandbox.list(**server.access)) < 60, "the first timeout")
    assert server.stop() == 0
    assert_nothing_is_left(server, processes)


def test_only_the_command_that_was_killed_is_out_of_memory(server):
    with server.create(memory="64 MiB") as box:
        failing, killed = box.start("cat; exit 1", stdin=True), box.start("cat", stdin=True)
        assert box.run("python3 -c 'b\"x\" * (512 << 20)' && true").out_of_memory
        failing.close_stdin()
        killed.kill()
        ends = [(end.exit_code, end.out_of_memory) for end in (failing.wait(), killed.wait())]
        assert ends == [(1, False), (137, False)]
        assert box.run("python3 -c 'b\"x\" * (512 << 20)' || exit 2").out_of_memory


def test_the_timeout_of_a_command_stands_still_in_a_pause(box):
    patient, endless = (box.start("cat", stdin=True, timeout=2) for _ in range(2))
    box.pause()
    # Only the passing of time can show it.
    time.sleep(2.2)
    box.resume()
    patient.close_stdin()
    assert patient.wait().exit_code == 0
    with pytest.raises(errors.Timeout):
        endless.wait()


def test_a_native_stop_and_resume_are_sessions_of_vercel(server):
    with Project(server).tidy_client() as client:
        made = client.create_sandbox()
        box = Sandbox.connect(made.name, **server.access)
        box.files.remove("/vercel/sandbox", privileged=True, recursive=True)
        box.stop()
        [taken] = server.call("GET", f"/api/v1/snapshots?sandbox={box.id}").json()
        assert taken["metadata"]["vercel.method"] == "automatic"
        box.resume()
        assert box.files.exists("/vercel/sandbox")


def test_a_create_of_e2b_takes_a_spare(start_server):
    server = start_server()
    server.create().delete()
    wait_until(lambda: figure(server, "spare_sandboxes") == 2, "the spares to start")
    body, key = {"templateID": "base"}, {"X-API-Key": server.key}
    made = server.call("POST", "/sandboxes", body, key).json()["sandboxID"]
    assert made.startswith("sbe2b") and figure(server, "spare_sandboxes_used_total") == 1
    sh(Sandbox.connect(made, **server.access), "echo $E2B_SANDBOX_ID > id")
    server.kill()
    again = Sandbox.connect(made, **start_server(data_dir=server.data_dir).access)
    assert again.files.read("id") == f"{made}\n"


def test_the_modules_of_the_engine_import_one_way():
    def names(prefix, text):
        paths = re.findall(rf"{prefix}(\{{[^;]*\}}|\w+)", text)
        return {name for path in paths for name in re.findall(r"\w+", path)}

    modules = {path.stem for path in ENGINE.iterdir()} - {"lib"}
    top = (ENGINE / "lib.rs").read_text()
    homes = {name: one for one in modules for name in {one, *names(f"pub use {one}::", top)}}
    imports = {module: set() for module in modules}
    for path in set(ENGINE.rglob("*.rs")) - {ENGINE / "lib.rs"}:
        module = Path(path.relative_to(ENGINE).parts[0]).stem
        used = names(r"\bcrate::", path.read_text())
        imports[module] |= {homes[name] for name in used if name in homes} - {module}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("machine") < order.index("files") < order.index("sandbox")

"""Three nodes on a real API server, etcd and MinIO, with only the rights that the chart gives."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomllib
from bench.kubernetes import kubernetes as running_kubernetes
from playwright.sync_api import expect

from sandbank import Sandbox, Store, Volume, errors
from support import PATIENCE, wait_until
from support.browser import chromium, press, use_files_and_terminal
from support.builds import Project
from support.cli import Cli
from support.cluster import Cluster, listed, through
from support.data import MIB, contents, is_running, noise, sh
from support.e2b import E2b
from support.host import descendants
from support.paths import KERNELS, TARGET
from support.s3 import Prefix
from support.services import WEB, fetch
from support.stores.quirks import OneWriteASecond

TICKING = "exec 3>/dev/shm/ticks; while echo >&3; do sleep 0.05; done"


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with running_kubernetes(TARGET / "tools/kube/bin", tmp_path_factory.mktemp("kube")) as api:
        yield api


@pytest.fixture
def cluster(kubernetes, minio, start_server):
    with contextlib.closing(Cluster(kubernetes, minio, start_server)) as cluster:
        yield cluster


def readiness(node):
    with contextlib.suppress(OSError):
        return node.call("GET", "/ready").status


def is_frozen(node):
    """Whether the kernel holds every command of the node."""
    states = []
    for pid in descendants(node.pid):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text() == "bash\n":
                wchan = Path(f"/proc/{pid}/wchan").read_text()
                stat = Path(f"/proc/{pid}/stat").read_text().split()[2]
                states.append("freez" in wchan or stat == "D")
    return bool(states) and all(states)


def test_the_chart_gives_no_more_than_the_nodes_need(cluster, kubernetes):
    here, token = f"namespaces/{cluster.namespace}", cluster.token
    for method, path, status in [
        ("GET", f"/api/v1/{here}/secrets/sandbank", 200),
        ("GET", f"/api/v1/{here}/secrets", 403),
        ("GET", f"/api/v1/{here}/secrets/keys", 403),
        ("GET", f"/api/v1/{here}/pods", 403),
        ("DELETE", f"/apis/coordination.k8s.io/v1/{here}/leases/sandbank.a", 403),
        ("GET", "/apis/coordination.k8s.io/v1/namespaces/default/leases", 403),
    ]:
        assert kubernetes.call(method, path, token=token)[0] == status, path
    spec = kubernetes.call("GET", f"/apis/apps/v1/{here}/statefulsets/sandbank")[1]["spec"]
    pod = spec["template"]
    pod["metadata"]["name"] = "sandbank-0"
    pod["spec"]["volumes"].append({"name": "data", "emptyDir": {}})
    assert kubernetes.call("POST", f"/api/v1/{here}/pods?dryRun=All", pod)[0] == 201

    # The chart's own config, with only what a pod would have filled in.
    config = kubernetes.call("GET", f"/api/v1/{here}/configmaps/sandbank")[1]["data"]["config.toml"]
    config = re.sub("store = .*", lambda _: cluster.minio.config(cluster.namespace), config)
    config += '\nlisten = "127.0.0.1:0"\nnode = "a"'
    env = {"KUBECONFIG": kubernetes.kubeconfig(cluster.namespace, token)}
    node = cluster.nodes["a"] = cluster.start_server(config=config, env=env)
    probes = [value for name, value in pod["spec"]["containers"][0].items() if "Probe" in name]
    assert {node.call("GET", it["httpGet"]["path"], headers={}).status for it in probes} == {
        200,
        204,
    }
    secret = kubernetes.call("GET", f"/api/v1/{here}/secrets/sandbank")[1]["data"]
    kubernetes.helm("upgrade", cluster.namespace, "--set", "nodes=5")
    assert kubernetes.call("GET", f"/api/v1/{here}/secrets/sandbank")[1]["data"] == secret


def test_the_chart_mounts_registry_logins_and_sets_up_an_identity(cluster, kubernetes, capfd):
    values = r"registrySecret=logins,podLabels.azure\.workload\.identity/use=true"
    values += ",storeOptions.instance_credentials=true,config=max_sandboxes = 7"
    kubernetes.helm("upgrade", cluster.namespace, "--set", values)
    here = f"namespaces/{cluster.namespace}"
    text = kubernetes.call("GET", f"/api/v1/{here}/configmaps/sandbank")[1]["data"]["config.toml"]
    config = tomllib.loads(text)
    assert config["store_options"] == {"instance_credentials": "true"}
    assert config["max_sandboxes"] == 7

    spec = kubernetes.call("GET", f"/apis/apps/v1/{here}/statefulsets/sandbank")[1]["spec"]
    assert spec["template"]["metadata"]["labels"]["azure.workload.identity/use"] == "true"
    pod, file = spec["template"]["spec"], Path(config["docker_config"])
    [volume] = [one for one in pod["volumes"] if "secret" in one]
    assert volume["secret"] == {
        "secretName": "logins",
        "defaultMode": 0o400,
        "items": [{"key": ".dockerconfigjson", "path": file.name}],
    }
    mount = {"name": volume["name"], "mountPath": str(file.parent), "readOnly": True}
    assert mount in pod["containers"][0]["volumeMounts"]

    with pytest.raises(subprocess.CalledProcessError):
        kubernetes.helm("upgrade", cluster.namespace, "--set", "storeOptions.account_key=hush")
    assert "put account_key in existingSecret" in capfd.readouterr().err


def test_a_store_may_allow_one_write_a_second_to_a_key(cluster, minio):
    with contextlib.closing(OneWriteASecond(minio.port)) as proxy:
        cluster.minio = SimpleNamespace(port=proxy.port, config=minio.config)
        node = cluster.start("a")
        node.create(name="again").delete()
        box = node.create(name="again")
        box.files.write("file", "kept")
        saved = box.snapshot()
        stored = Prefix(minio)
        stored.name = f"{cluster.namespace}/leases"
        assert not stored.keys()
        box.delete()
        assert Store(**node.access).get(saved.id).id == saved.id
        for group in ["probes", "claims", "leases"]:
            assert any(f"/{group}/" in key for key in proxy.refused), group


def test_any_node_serves_every_call(cluster, kubernetes, tmp_path):
    a, b, c = (cluster.start(name, "max_sandboxes = 3") for name in "abc")
    boxes = [a.create(name=f"box{n}", env={"TOKEN": "hunter2"}) for n in range(3)]
    assert sorted(listed(c).values()) == ["a", "b", "c"] and list(listed(b)) == [
        it.id for it in boxes
    ]
    with pytest.raises(errors.AlreadyExists):
        c.create(name="box0")
    box = Sandbox.connect("box0", **b.access)
    assert box.info().node == "a"
    with box.files.watch(".") as watch:
        box.files.write("big", noise(12 * MIB))
        assert next(watch).path == "/workspace/big"
    assert contents(through(c, box)) == {"big": noise(12 * MIB)}
    assert [one.path for one in box.run("echo hi >index.html", track=True).changes] == [
        "/workspace/index.html"
    ]
    assert [one.kind for one in boxes[1].diff(box, root="index.html")] == ["removed"]

    box.start("python3 -m http.server 8000")
    port = box.url(8000).split("/", 3)
    wait_until(lambda: c.call("GET", f"/{port[3]}", headers={"Host": port[2]}).body == b"hi\n")
    with Cli(c.env, tmp_path).start("forward", box.id, "0:8000") as tunnel:
        local = re.search(rb"127\.0\.0\.1:\d+", tunnel.stdout.readline())[0].decode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"http://{local}/", timeout=PATIENCE).read() == b"hi\n"

    # A node that has the layers is preferred, until it is full.
    snapshot = box.snapshot()
    first = c.create(snapshot=snapshot).info().node
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{cluster.namespace}/leases"
    wait_until(lambda: snapshot.id in str(kubernetes.call("GET", leases)[1]))
    # A new tenant makes the other nodes read the leases at once.
    b.tenant("ann")
    assert a.create(snapshot=snapshot).info().node == first != "a"
    assert len({a.create().info().node for _ in range(4)}) == 2
    with pytest.raises(errors.LimitExceeded):
        b.create()

    # The nodes' port answers nobody else, and the store shows no variable.
    lease = kubernetes.call("GET", f"{leases}/sandbank.a")[1]
    address = json.loads(lease["metadata"]["annotations"]["sandbank/advert"])["address"]
    with socket.create_connection(("127.0.0.1", int(address.split(":")[1])), PATIENCE) as stranger:
        stranger.sendall(b"GET /api/v1/sandboxes HTTP/1.1\r\nHost: x\r\n".ljust(64))
        assert len(stranger.makefile("rb").read()) == 64
    forged = {"count": 1, "caller": {"key": [0] * 32}, "address": "::1", "is_secure": False}
    assert (
        a.call("GET", "/api/v1/sandboxes", headers={"sandbank-hop": json.dumps(forged)}).status
        == 401
    )
    stored = Prefix(cluster.minio)
    stored.name = cluster.namespace
    assert b"hunter2" not in stored.get(f"claims/{box.id}")


def test_the_console_follows_a_sandbox_on_another_node(cluster):
    box = cluster.start("a").create()
    other = cluster.start("b")
    with chromium() as browser:
        page = browser.new_page()
        use_files_and_terminal(page, other, box)
        sh(box, "sudo install -m 600 /dev/null closed")
        page.get_by_role("link", name="Files").click()
        press(page, "Download folder")
        expect(page.get_by_role("alert")).to_contain_text("closed")


def test_sandboxes_on_different_nodes_merge(cluster):
    a = cluster.start("a", "history.keep_automatic = 1")
    key = a.tenant("ann").key
    box = a.with_key(key).create(track=True)
    sh(box, "seq 9 >f")
    b = cluster.start("b", "history.keep_automatic = 1")
    start = box.snapshot()
    others = (b.with_key(key).create(snapshot=start, name=f"try-{n}") for n in range(9))
    other = next(one.info() for one in others if one.info().node == "b")
    far, box = through(a.with_key(key), other), through(b.with_key(key), box)
    sh(box, "echo ours >>f")
    for text in ["first", "second"]:
        sh(far, f"sed -i '1s/.*/{text}/' f")
        box.merge(other.name)
        assert box.files.read("f").split()[::9] == [text, "ours"]
        Store(**b.access).gc()
    far.merge(box)
    assert far.files.read("f") == box.files.read("f")
    box.undo(box.run("rm f"))
    assert box.merge(far).changed == 0
    with pytest.raises(errors.SandboxGone):
        a.create().merge(far)


def test_tenants_volumes_and_the_other_doors_hold_on_every_node(cluster):
    from e2b import Sandbox as E2bSandbox

    a, b, c = map(cluster.start, "abc")
    key = a.tenant("ann", sandboxes=2).key
    volume = Volume.create("shared", **a.with_key(key).access)
    box = b.with_key(key).create(volumes={"/v": "shared"})
    sh(box, "echo kept >/v/f")
    assert box.info().node == "a"
    assert Volume.connect("shared", **c.with_key(key).access).files.read("f") == "kept\n"
    assert [one.id for one in Volume.list(**b.with_key(key).access)] == [volume.id]
    c.with_key(key).create()
    with pytest.raises(errors.LimitExceeded, match="quota"):
        b.with_key(key).create()
    with pytest.raises(errors.SandboxGone):
        through(b, box)
    assert b.call("DELETE", "/api/v1/tenants/ann").status == 200
    assert c.with_key(key).call("GET", "/api/v1/sandboxes").status == 401
    assert listed(c.tenant("ann")) == {}

    with E2b(a).in_this_process():
        made = [E2bSandbox.create() for _ in range(3)]
        assert len(set(listed(a).values())) > 1
        for sbx in made:
            sbx.commands.run("echo $E2B_SANDBOX_ID >/tmp/id")
            signed = sbx.download_url("/tmp/id").removeprefix(a.url)
            assert b.call("GET", signed, headers={}).body.decode().strip() == sbx.sandbox_id
        pages, seen = E2bSandbox.list(limit=2), []
        while pages.has_next:
            seen.append([one.sandbox_id for one in pages.next_items()])
        assert seen == [[made[2].sandbox_id, made[1].sandbox_id], [made[0].sandbox_id]]

    for name in ["one", "two", "three"]:
        session = a.call("POST", "/vercel/v3/sandboxes", {"projectId": "p", "name": name}).json()
        command = {"command": "echo", "args": [name], "wait": True, "logs": True}
        path = f"/vercel/v2/sandboxes/sessions/{session['session']['id']}/cmd"
        assert all(
            f"{name}\\n".encode() in node.call("POST", path, command).body for node in [b, c]
        )
    token = a.call("POST", "/api/v1/vercel-tokens", {}).json()["token"]
    b, c = b.with_key(token), c.with_key(token)
    assert [node.call("GET", "/vercel/v2/sandboxes/one").status for node in [b, c]] == [200, 200]
    path = "/vercel/v2/sandboxes?sortBy=name&sortOrder=asc&limit=2"
    page = b.call("GET", path).json()
    rest = c.call("GET", f"{path}&cursor={page['pagination']['next']}").json()
    assert [one["name"] for one in page["sandboxes"] + rest["sandboxes"]] == ["one", "three", "two"]


def test_any_node_answers_for_a_build_of_e2bs_and_for_its_template(cluster, tmp_path):
    from e2b import Sandbox as E2bSandbox
    from e2b import Template

    a, b = map(cluster.start, "ab")
    (tmp_path / "note").write_text("shared")
    template = Template(tmp_path).from_base_image().copy("note", "note")
    with E2b(a).in_this_process():
        built = Template.build(template, "app:v1")
        endless = Template.build_in_background(template.run_cmd("echo begun; sleep 999"), "app")
    with E2b(b).in_this_process():

        def said(build):
            return [entry.message for entry in Template.get_build_status(build).log_entries]

        assert "COPY note note" in "".join(said(built))
        wait_until(lambda: "begun" in said(endless), "the step's output")
        a.stop()
        assert Template.get_build_status(endless).status == "error"
        assert Template.get_build_status(built).status == "ready"
        assert E2bSandbox.create(f"app:{built.build_id}").files.read("note") == "shared"
        assert listed(b).keys() == {one.sandbox_id for one in E2bSandbox.list().next_items()}


def test_a_drain_moves_every_byte_and_keeps_the_ids(cluster):
    a = cluster.start("a")
    stored, volume = Prefix(cluster.minio), Volume.create("stays", **a.access)
    busy = a.create(name="busy", env={"COLOUR": "red"}, mounts={"/mnt/data": stored.mount()})
    paused, pinned = a.create(), a.create(volumes={"/v": volume})
    paused.files.write("f", "asleep")
    paused.pause()
    b, c = cluster.start("b"), cluster.start("c")
    busy, written = through(b, busy), {}
    busy.files.write("/mnt/data/object", "uploaded")

    a.process.terminate()
    while a.process.poll() is None:
        name = f"f{len(written)}"
        with contextlib.suppress(errors.Unavailable):
            busy.files.write(name, name)
            written[name] = name.encode()
    assert a.process.returncode == 0
    assert listed(c).keys() == {busy.id, paused.id} and "a" not in listed(c).values()
    assert written.items() <= contents(busy).items() and busy.info().warnings == []
    assert (
        sh(Sandbox.connect("busy", **c.access), "echo $COLOUR; cat /mnt/data/object")
        == "red\nuploaded"
    )
    assert through(c, paused).info().state == "stopped" and contents(through(b, paused)) == {
        "f": b"asleep"
    }
    assert os.listdir(a.data_dir / "sandboxes") == [pinned.id]
    with pytest.raises(errors.Unavailable, match="volumes do not move"):
        through(b, pinned)
    cluster.start("a")
    sh(through(b, pinned), "touch /v/back")

    # With no node left to take them, they wait in the store.
    for node in list(cluster.nodes.values()):
        assert node.stop() == 0
    assert written.items() <= contents(through(cluster.start("d"), busy)).items()


def test_a_killed_nodes_sandboxes_resume_from_their_last_snapshots(cluster):
    a = cluster.start("a", interval="1s")
    box, store = a.create(), Store(**a.access)
    box.files.write("f", "first")
    a.kill()
    a = cluster.start("a", interval="1s")
    box, store = through(a, box), Store(**a.access)
    assert box.files.read("f") == "first"

    sleeper = box.start("sleep 600")
    # Once a second automatic snapshot has begun, the first is the one to resume from.
    for text in ["second", "third"]:
        box.files.write("f", text)
        wait_until(lambda t=text: t in [store.files(it).read("f") for it in store.list(all=True)])
    b, c = cluster.start("b"), cluster.start("c")
    a.kill()
    moved = through(b, box)
    with pytest.raises(errors.RolledBack, match=moved.info().snapshot):
        moved.files.read("f")
    assert moved.files.read("f") in ("second", "third")
    assert [(info.id, info.interrupted) for info in moved.commands()] == [(sleeper.id, True)]
    assert moved.info().snapshot in through(c, box).info().warnings[0]
    assert listed(c) == {box.id: moved.info().node}


def test_a_node_that_is_cut_off_stops_and_is_fenced(cluster):
    a = cluster.start("a")
    box = a.create()
    box.files.write("f", "saved")
    saved = box.snapshot()
    box.files.write("f", "only on a")
    box.start(TICKING)
    b, _ = cluster.start("b"), cluster.start("c")

    # A snapshot is under way as the links fail, and its writes arrive after the takeover.
    a.store.up.clear()
    a.api.up.clear()
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(box.snapshot)
        wait_until(lambda: is_frozen(a), "the sandbox to be frozen")
        assert readiness(a) in (503, None)
        assert listed(b)[box.id] != "a" and is_frozen(a)
        moved = through(b, box)
        with pytest.raises(errors.RolledBack, match=saved.id):
            moved.files.write("f", "on its new node")
        moved.files.write("f", "on its new node")
        a.store.up.set()
        with pytest.raises(errors.SandbankError):
            late.result()
    with pytest.raises(errors.Unavailable, match="no lease"):
        box.files.read("f")
    store = Store(**b.access)
    assert [one.id for one in store.list()] == [saved.id]

    a.api.up.set()
    wait_until(lambda: readiness(a) == 204, "the node to join again")
    assert box.files.read("f") == "on its new node" and os.listdir(a.data_dir / "sandboxes") == []
    assert store.files(f"rescued-{box.id}").read("f") == "only on a"
    assert listed(a) == listed(b) and store.verify().problems == []


def test_nothing_moves_or_ends_while_the_api_server_is_away(cluster, kubernetes):
    nodes = list(map(cluster.start, "abc"))
    boxes = [nodes[0].create() for _ in nodes]
    for box in boxes:
        box.start(TICKING)
    before = listed(nodes[0])
    kubernetes.process.send_signal(signal.SIGSTOP)
    try:
        assert [sh(box, "echo served") for box in boxes] == ["served\n"] * 3
        wait_until(lambda: all(map(is_frozen, nodes)), "the sandboxes to be frozen")
        with pytest.raises(errors.Unavailable, match="no lease"):
            boxes[0].run("true")
    finally:
        kubernetes.process.send_signal(signal.SIGCONT)
    wait_until(lambda: all(readiness(node) == 204 for node in nodes), "the nodes to serve again")
    assert listed(nodes[1]) == before
    assert all(wait_until(lambda box=box: is_running(box, "sleep")) for box in boxes)


def test_gc_is_safe_while_all_nodes_write(cluster):
    nodes = [cluster.start(name, interval="1s") for name in "abc"]
    stores = [Store(**node.access) for node in nodes]

    def write(node):
        box, store, kept = node.create(), Store(**node.access), {}
        for turn in range(6):
            # The same bytes on every node, so that one's garbage is what another needs.
            box.files.write("f", data := noise(200_000, turn % 3))
            snapshot = box.snapshot()
            kept.update({snapshot.id: data}) if turn % 2 else store.delete(snapshot)
        box.delete()
        return kept

    with ThreadPoolExecutor(3) as pool:
        writers, turn = [pool.submit(write, node) for node in nodes], 0
        while not all(writer.done() for writer in writers):
            stores[(turn := turn + 1) % 3].gc()
    stores[0].gc()
    assert stores[1].verify().problems == []
    for writer in writers:
        for snapshot, data in writer.result().items():
            assert stores[2].files(snapshot).read("f", encoding=None) == data
    stored = Prefix(cluster.minio)
    stored.name = cluster.namespace
    assert not [key for key in stored.keys() if key.startswith(("claims", "holds", "names"))]  # noqa: SIM118


def test_any_node_prunes_after_a_deleted_sandbox_and_spares_a_live_one(cluster):
    a = cluster.start("a")
    live, gone = a.create(), a.create()
    for box in [live, gone]:
        box.run("echo $RANDOM >f", track=True)
    gone.delete()
    store = Store(**cluster.start("b").access)
    before = store.list(sandbox=live.id, all=True)

    report = store.purge(gone.id)
    assert report.snapshots_removed == 2 and [one.id for one in report.kept] == ["b"]
    assert store.prune().snapshots_removed == 0
    assert store.list(all=True) == before
    assert (store.df().node, store.df().sandboxes) == ("b", [])
    assert store.purge(live.id).snapshots_removed and listed(a) == {}


def test_services_and_templates_move_between_nodes(cluster):
    a = cluster.start("a")
    box = a.create(services={"web": WEB}, env={"MODE": "kept"}, cwd="/tmp/site", sudo=False)
    url, b = box.url(8000), cluster.start("b")
    box.snapshot("site")
    box.run("true")
    sleeper = box.start("sleep 600")
    assert a.stop() == 0
    wait_until(lambda: through(b, box).services()["web"].state == "ready")
    assert fetch(b, url) == 200
    [ended] = through(b, box).commands()
    assert (ended.id, ended.exit_code, ended.interrupted) == (sleeper.id, 137, True)
    assert through(b, box).attach(sleeper.id).wait().exit_code == 137
    with b.create("site") as made:
        assert sh(made, "echo $MODE $PWD; sudo true || echo no") == "kept /tmp/site\nno\n"
        assert made.services()["web"].state == "ready"


def test_a_build_and_its_cache_serve_on_every_node(cluster, tmp_path):
    first, second = (Project(cluster.start(name), tmp_path) for name in "ab")
    second.name = first.name
    dockerfile = """
        FROM host AS made
        RUN cat /proc/sys/kernel/random/uuid >/mark
        FROM scratch
        COPY --from=made /mark /
        COPY late /
    """
    first.write({"late": "1"})
    image = first.build(dockerfile)
    with second.server.create(first.name) as box:
        mark = box.files.read("/mark")
    second.write({"late": "2"})
    newer = second.build()
    assert second.log.count("cached\n") == 2
    with first.server.create(first.name) as box:
        assert (box.files.read("/mark"), box.files.read("/late")) == (mark, "2")
    built = [one.id for one in first.images.list() if one.id.startswith("sn")]
    assert sorted(built) == sorted([image.id, newer.id])
    first.images.remove(first.name)
    assert not any(one.names for one in second.images.list())


@pytest.mark.long
def test_code_runs_through_any_node_and_its_contexts_move(cluster):
    from e2b import TimeoutException
    from e2b_code_interpreter import Sandbox as Interpreter

    a = cluster.start("a")
    box = a.create(env={"PYTHONPATH": "/workspace"})
    large = ["/bin", "/pandas", "/numpy*", "/matplotlib", "/fontTools", "/pillow*", "/PIL"]
    box.files.upload(KERNELS / "python", "/workspace", exclude=large)
    b = cluster.start("b")
    box, forever = through(b, box), "import time; print(x, flush=True); time.sleep(600)"
    box.run_code("x = 1")
    with pytest.raises(ZeroDivisionError):
        box.run_code(forever, on_stdout=lambda _: 1 / 0)
    with E2b(b).in_this_process():
        sbx = Interpreter.connect(box.id)
        with pytest.raises(TimeoutException):
            sbx.run_code(forever, timeout=1)
        assert sbx.run_code("x", timeout=PATIENCE).text == "1"
    contexts = box.contexts.list()
    assert a.stop() == 0
    assert box.contexts.list() == contexts and "no variables" in box.run_code("x").stderr

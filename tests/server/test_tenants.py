"""Each tenant has its own sandboxes, snapshots, volumes and quota."""

import io
import json
import re

import pytest

from sandbank import Grant, S3Mount, Sandbox, Store, Volume, errors
from support import CHECKOUT
from support.cli import Cli
from support.data import MIB, member, noise, sh, tar_of
from support.e2b import E2b

SOURCE = CHECKOUT / "crates/server/src"
METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]
SECRET = "what-only-ann-knows"
ROUTE = r'\.(?:route|get|post|put|patch|delete)\(\s*"(/[^"]*)"'


@pytest.fixture
def host(start_server):
    return start_server()


def routes_in(*files):
    """Read from the source, so that a new route cannot be missed."""
    text = "".join((SOURCE / file).read_text() for file in files)
    return re.findall(ROUTE, text)


def vercel_routes():
    parts = re.split(r"let sandboxes =|\n    Routes::new", (SOURCE / "vercel/mod.rs").read_text())
    prefixes = ["/v2/sandboxes/sessions/{session}", "/v2/sandboxes", ""]
    for prefix, part in zip(prefixes, parts, strict=True):
        for route in re.findall(ROUTE, part):
            yield f"/vercel{prefix}{route}".rstrip("/")


class Estate:
    """One of everything, through each door, with the secret in it."""

    def __init__(self, ann):
        self.ann, notes = ann, {"note": SECRET}
        self.box = ann.create(name="hers", metadata=notes)
        self.box.files.write("f", SECRET)
        self.snapshot = self.box.snapshot(name="hers")
        self.volume = Volume.create("hers", metadata=notes, **ann.access)
        self.volume.files.write("f", SECRET)
        self.command = self.box.start(f"echo {SECRET}; sleep 1000")
        uploads = f"/api/v1/sandboxes/{self.box.id}/uploads"
        headers = {"Authorization": f"Bearer {ann.key}", "Sandbank-Operation": "operation-1"}
        upload = ann.call("POST", uploads, {"path": "up"}, headers).json()["id"]
        e2b = ann.call("POST", "/sandboxes", {"templateID": "base", "metadata": notes}).json()
        asked = {"projectId": "p", "name": "hers-too", "tags": notes}
        session = ann.call("POST", "/vercel/v3/sandboxes", asked).json()["session"]["id"]
        self.e2b_id, self.ids = e2b["sandboxID"], [upload, session, self.volume.id]
        self.ids += [self.box.id, self.e2b_id, self.snapshot.id, self.command.id]
        self.values = {
            "sandbox": [self.box.id, "hers"],
            "volume": [self.volume.id, "hers"],
            "snapshot": [self.snapshot.id, "hers"],
            "id": [self.e2b_id, self.volume.id, self.snapshot.id, "hers"],
            "name": ["hers-too", "hers"],
            "session": [session],
            "command": [self.command.id],
            "step": [self.command.id],
            "upload": [upload],
            "operation": ["operation-1"],
            "port": ["8000"],
            "tenant": ["ann"],
            "key": ["ky0000000000000000"],
            "context": ["python"],
            "hash": ["x"],
            "build": ["x"],
        }

    def paths(self, route):
        if not (hole := re.search(r"{(\*?\w+)}", route)):
            return [route]
        filled = (route.replace(hole[0], value, 1) for value in self.values[hole[1]])
        return [path for one in filled for path in self.paths(one)]

    def state(self):
        routes = ["sandboxes", "volumes", "snapshots?all=true", f"sandboxes/{self.box.id}/log"]
        listed = [self.ann.call("GET", f"/api/v1/{route}").json() for route in routes]
        return listed, self.box.files.read("f"), self.volume.files.read("f")


def test_no_route_of_any_door_gives_a_stranger_anything(host):
    estate, bob = Estate(host.tenant("ann")), host.tenant("bob")
    native = host.call("GET", "/api/v1/openapi.json").json()["paths"]
    others = routes_in("e2b/control/mod.rs", "e2b/volumes/mod.rs", "e2b/volumes/content.rs")
    routes = [*native, "/metrics", "/api/v1/openapi.json", *others, *vercel_routes()]
    envd = routes_in("e2b/envd/mod.rs", "e2b/envd/files/mod.rs")
    for service in ["filesystem", "process"]:
        source = (SOURCE / f"e2b/envd/{service}/mod.rs").read_text()
        names = re.findall(r'\("(\w+)", (?:unary|streaming)', source)
        envd += [f"/{service}.{service.title()}/{name}" for name in names]
    assert len(routes) > 120 and len(envd) > 20
    before = estate.state()

    def ask(method, path, key, **headers):
        headers |= {"Authorization": f"Bearer {key}", "X-API-Key": key} if key else {}
        query = "?path=f" if re.search("/files|volumecontent", path) and method != "POST" else ""
        reply = host.call(method, path + query, b"{}", headers)
        text = reply.body.decode(errors="replace")
        assert SECRET not in text, (method, path)
        assert not [one for one in estate.ids if one in text and one not in path + str(headers)]
        return reply.status

    # Of what is nobody's these say only that, and the last makes a drive of the caller's own.
    harmless = r"operations/|/stop$|/vercel/v2/sandboxes/snapshots/|drives/hers"
    for route in routes:
        for path in estate.paths(route):
            for method in METHODS:
                for key in [None, "e2b_0123"]:
                    status = ask(method, path, key)
                    by_token = re.match("/volumecontent|/vercel/terminals", path)
                    refusals = [400, 401, 403, 404, 405] if by_token else [401, 403, 405]
                    assert status in refusals, (method, path, status)
                status = ask(method, path, bob.key)
                assert status < 500, (method, path)
                assert status >= 400 or path == route or re.search(harmless, path), (method, path)
    for path in envd:
        for method in METHODS:
            for key in [None, "e2b_0123", bob.key]:
                headers = {"E2b-Sandbox-Id": estate.e2b_id, "X-Access-Token": key or ""}
                assert ask(method, path, key, **headers) in (401, 405) or path == "/health"
    assert bob.call("GET", "/api/v1/operations/operation-1").json()["state"] == "not_seen"
    assert estate.state() == before


def test_what_is_named_in_a_request_must_be_the_callers_own(host):
    estate = Estate(host.tenant("ann"))

    def try_as(other):
        box, store = other.create(name="hers"), Store(**other.access)
        own = box.snapshot()
        for snapshot in [estate.snapshot.id, "hers"]:
            for attempt in [
                lambda it: other.create(snapshot=it),
                box.restore,
                box.diff,
                lambda it: store.diff(own, it),
                lambda it: store.patch(it, own),
            ]:
                with pytest.raises(errors.NotFound):
                    attempt(snapshot)
        for volume in [estate.volume.id, "hers"]:
            with pytest.raises(errors.NotFound):
                other.create(volumes={"/v": volume})
            with pytest.raises(errors.NotFound):
                Volume.create("copy", copy_of=volume, **other.access)
        assert (
            other.call("GET", f"/api/v1/diff?from={own.id}&sandbox={estate.box.id}").status == 410
        )
        assert other.call("POST", "/sandboxes", {"templateID": "hers"}).status == 404
        assert [one.id for one in Sandbox.list(**other.access)] == [box.id]
        assert [one.id for one in store.list(all=True)] == [own.id]

    try_as(host.tenant("bob"))
    try_as(host)


def test_a_tenant_uses_e2bs_sdk_as_the_main_key_does(host):
    from e2b import Sandbox as E2bSandbox

    with E2b(host.tenant("ann")).in_this_process(), E2bSandbox.create() as sbx:
        assert sbx.commands.run("echo hi").stdout == "hi\n"
        assert Sandbox.list(**host.access) == []


def test_each_quota_holds_and_names_itself(start_server, tmp_path):
    host = start_server(config=f'[[grants]]\npath = "{tmp_path}"')
    limits = {"memory": 64 * MIB, "processes": 50}
    ann = host.tenant("ann", sandboxes=1, volumes=1, snapshots=1, limits=limits)
    with pytest.raises(errors.LimitExceeded, match=r"quota.*memory"):
        ann.create(memory="65 MiB")
    with pytest.raises(errors.PermissionDenied, match="host_access"):
        ann.create(grants=[Grant(tmp_path, "/g")])
    box, store = ann.create(), Store(**ann.access)
    assert (box.info().memory, box.info().processes) == (64 * MIB, 50)
    snapshot = box.snapshot()
    Volume.create("one", **ann.access)
    for attempt, complaint in [
        (ann.create, "1 sandboxes"),
        (box.fork, "1 sandboxes"),
        (lambda: box.update(processes=51), "processes"),
        (lambda: Volume.create("two", **ann.access), "1 volumes"),
        (box.snapshot, "1 snapshots"),
        (lambda: store.name(snapshot, "again"), "1 snapshots"),
        (lambda: store.import_tar(io.BytesIO(tar_of(member("f")))), "1 snapshots"),
    ]:
        with pytest.raises(errors.LimitExceeded, match=complaint):
            attempt()
    for attempt in [store.gc, store.verify, lambda: box.mount("/m", S3Mount("b", profile="p"))]:
        with pytest.raises(errors.PermissionDenied):
            attempt()

    host.tenant("ann", snapshot_bytes=MIB, host_access=True)
    ann.create(grants=[Grant(tmp_path, "/g")])
    box.files.write("big", noise(MIB))
    box.snapshot()
    with pytest.raises(errors.LimitExceeded, match="bytes of snapshots"):
        box.snapshot()
    box.restore(snapshot)


def test_keys_are_made_and_revoked_from_the_command_line(host, start_server, tmp_path):
    cli = Cli(host.env, tmp_path)
    first = cli.text("key", "create", "ann", "--note", "ci")
    second = cli.json("key", "create", "ann")
    assert re.fullmatch("e2b_[0-9a-f]{40}", first)
    cli("tenant", "quota", "ann", "--sandboxes", "3")
    assert "1.00 GiB" in cli.text("tenant", "quota", "ann", "--memory", "1GiB")
    assert b"own key" in Cli(host.with_key(first).env, tmp_path)("key", "ls", status=1).stderr
    box = host.with_key(second["key"]).create(name="kept")
    box.snapshot()
    with box.files.watch(".") as watch:
        cli("key", "revoke", second["id"])
        with pytest.raises(errors.Unauthorized):
            next(watch)

    host.kill()
    assert first not in (host.data_dir / "tenants.json").read_text() + host.log.read_text()
    host = start_server(data_dir=host.data_dir)
    cli = Cli(host.env, tmp_path)
    assert [key["note"] for key in cli.json("key", "ls")] == ["ci"]
    assert cli.json("tenant", "ls")[0]["quota"]["sandboxes"] == 3
    assert Sandbox.connect("kept", **host.with_key(first).access).id == box.id
    cli("tenant", "rm", "ann", status=1)
    cli("tenant", "rm", "ann", "--force")
    assert cli.json("key", "ls") == cli.json("tenant", "ls") == []
    again = host.tenant("ann")
    assert Sandbox.list(**again.access) == Store(**again.access).list(all=True) == []


def test_a_newer_list_of_tenants_is_refused(host, start_server):
    host.stop()
    (host.data_dir / "tenants.json").write_text('{"version": 2}')
    with pytest.raises(RuntimeError, match=r"tenants\.json has version 2"):
        start_server(data_dir=host.data_dir)


def test_a_link_opens_one_download_for_as_long_as_its_key_holds(host):
    ann = host.tenant("ann")
    box = ann.create()
    box.files.write("f", "<script>")
    route = f"/api/v1/sandboxes/{box.id}/files/content?path=f"
    link = ann.call("POST", "/api/v1/links", {"route": route}).json()["route"]
    reply = host.call("GET", link, headers={})
    assert (reply.body, reply.headers["content-disposition"]) == (b"<script>", "attachment")
    assert host.call("GET", link.replace("path=f", "path=g"), headers={}).status == 401
    assert host.call("PUT", link, b"new", headers={}).status == 401
    assert ann.call("POST", "/api/v1/links", {"route": "/api/v1/keys?a"}).status == 400
    host.call("DELETE", f"/api/v1/keys/{host.call('GET', '/api/v1/keys').json()[0]['id']}")
    assert host.call("GET", link, headers={}).status == 401


def test_hostile_text_reaches_no_listing_and_no_log_as_it_is(start_server, tmp_path):
    server = start_server(env={"SANDBANK_LOG": "debug"})
    hostile = 'a\x1b]0;title\x07\x9b2J\r\n{"level":"ERROR","message":"forged"}'
    box, cli = server.create(metadata={hostile: hostile}), Cli(server.env, tmp_path)
    before = box.snapshot()
    sh(box, 'printf %s "$NAME" | tee "$NAME"; ln -s "$NAME" link', env={"NAME": hostile})
    box.run(["echo", hostile], track=True)
    cli("key", "create", "ann", "--note", hostile)
    printed = [cli("cp", f"{box.id}:{hostile}/x", "out", status=1).stderr]
    for words in [["ls"], ["ls", f"{box.id}:."], ["log", box.id], ["diff", before.id, box.id]]:
        printed.append(cli(*words).stdout)
    for text in map(bytes.decode, [*printed, cli("key", "ls").stdout]):
        assert "title" in text and not re.search("[\x1b\x07\x9b\r]|^{", text, re.M), text
    server.stop()
    lines = server.log.read_text().split("\n")[:-1]
    assert all(json.loads(line).get("message") != "forged" for line in lines)

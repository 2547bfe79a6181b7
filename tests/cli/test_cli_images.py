"""Images from the command line and from Python. No name here can lead to a public registry."""

import base64
import contextlib
import io
import json
import os
import pty
import select
import signal
import threading

import pytest

from sandbank import AsyncImages, Images, Store, errors
from support.cli import Cli
from support.images import Image, archive_of, busybox_layer, digest_of, layout, saying
from support.registry import CREDENTIALS, HTPASSWD, Registry, Site
from support.waiting import PATIENCE

AUTH = {"auth": base64.b64encode(b"ann:open sesame").decode()}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry


@pytest.fixture(scope="module")
def locked(registry, tmp_path_factory):
    """The name of an image in a registry that demands a login."""
    folder = tmp_path_factory.mktemp("locked")
    (folder / "htpasswd").write_text(HTPASSWD)
    auth = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
    registry.push("locked:1", saying("locked"))
    with contextlib.closing(Registry(folder, storage=registry.storage, auth=auth)) as locked:
        yield f"{locked.host}/locked:1"


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def cli(server, tmp_path):
    path = f"{tmp_path}:{os.environ['PATH']}"
    return Cli(server.env | {"DOCKER_CONFIG": str(tmp_path), "PATH": path}, tmp_path)


def configure(cli, **config):
    (cli.cwd / "config.json").write_text(json.dumps(config))


def test_run_pulls_only_what_is_missing(cli, registry):
    first = Image(busybox_layer(), Env=["WHICH=first"])
    name = registry.push("app:1", first)
    run = ["run", "--image", name, "--", "sh", "-c", "echo $WHICH"]
    done = cli(*run)
    assert (done.stdout, done.stderr) == (b"first\n", b"")
    assert [image["id"] for image in cli.json("image", "ls")] == [first.id]
    registry.push("app:1", Image(busybox_layer(), Env=["WHICH=second"]))
    assert cli.text(*run) == "first"
    assert name in cli.text("image", "pull", name)
    assert cli.text(*run) == "second"
    absent = f"{registry.host}/absent:1"
    assert b"absent" in cli("run", "--image", absent, "--", "true", status=125).stderr


def test_an_image_is_removed_by_the_id_that_is_listed(cli, registry):
    cli("image", "pull", registry.push("short:1", saying("short")))
    id = cli.text("image", "ls").splitlines()[1].split()[0]
    assert b"127.0.0.1:1/absent" in cli("image", "rm", "127.0.0.1:1/absent", id, status=1).stderr
    assert cli.json("image", "ls") == []


def test_a_terminal_shows_each_layer_and_ctrl_c_stops_the_pull(cli, registry):
    image = Image(saying("bars").tars[0], busybox_layer())
    registry.push("bars:1", image)
    over = threading.Event()

    def stall(request):
        reply = request.fetch_from(registry)
        if digest_of(image.layers[1]) not in request.path:
            return request.reply(*reply)
        request.reply(*reply, only=500_000)
        return over.wait(PATIENCE)

    ours, theirs = pty.openpty()
    cli.env["TERM"] = "xterm"
    with contextlib.closing(Site(stall)) as site, open(ours), open(theirs):
        with cli.start("image", "pull", f"{site.host}/bars:1", stderr=theirs) as process:
            seen = ""
            while not all(digest_of(layer)[7:19] in seen for layer in image.layers):
                assert select.select([ours], [], [], PATIENCE)[0], seen
                seen += os.read(ours, 4096).decode(errors="replace")
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 130
        over.set()
    assert cli.json("image", "ls") == []


def test_a_registrys_words_stay_text(cli):
    body = json.dumps({"errors": [{"code": "DENIED", "message": "go\x1b[2Jaway"}]}).encode()
    with contextlib.closing(Site(lambda request: request.reply(403, body=body))) as site:
        told = cli("image", "pull", f"{site.host}/app", status=1).stderr
    assert b"away" in told
    assert b"\x1b" not in told


def test_a_password_comes_from_standard_input(cli, locked):
    login = ["image", "pull", locked, "--username", "ann"]
    cli("image", "pull", locked, status=1)
    cli(*login, status=2)
    assert b"empty" in cli(*login, "--password-stdin", status=1).stderr
    assert b"HUSH" not in cli(*login, "--password-stdin", input=b"HUSH", status=1).stderr
    assert locked in cli.text(*login, "--password-stdin", input=b"open sesame\r\n")


def test_a_docker_login_serves_its_own_registry_alone(cli, locked):
    host = locked.partition("/")[0]
    configure(cli, auths={f"https://{host}/v2/": AUTH, "127.0.0.1": AUTH})
    cli("create", "--image", locked)
    cli("image", "pull", locked)
    demand = {"WWW-Authenticate": 'Basic realm="other"'}
    with contextlib.closing(Site(lambda request: request.reply(401, demand))) as other:
        cli("image", "pull", f"{other.host}/{host.replace(':', '/')}", status=1)
        cli("create", "--image", f"{other.host}/app", status=1)
    assert {request.headers["Authorization"] for request in other.requests} == {None}


def test_a_build_pulls_with_the_docker_login(cli, locked):
    (cli.cwd / "Dockerfile").write_text("ARG BASE\nFROM $BASE\n")
    build = ["image", "build", "-t", "app", "--build-arg", f"BASE={locked}"]
    wrong = {"auth": base64.b64encode(b"ann:wrong").decode()}
    configure(cli, auths={locked.partition("/")[0]: wrong})
    assert b"line 2" in cli(*build, status=1).stderr
    configure(cli, auths={locked.partition("/")[0]: AUTH})
    cli(*build)
    assert locked in cli.text("image", "ls")


def test_a_credential_helper_is_asked_only_when_needed(cli, locked):
    host = locked.partition("/")[0]
    helper, asked = cli.cwd / "docker-credential-test", cli.cwd / "asked"
    login = json.dumps({"Username": "ann", "Secret": "open sesame"})
    helper.write_text(f"#!/bin/sh\necho $1 $(cat) >>{asked}; echo '{login}'")
    helper.chmod(0o755)
    configure(cli, credsStore="absent", credHelpers={host: "test"})
    cli("create", "--image", locked)
    cli("create", "--image", locked)
    assert asked.read_text() == f"get {host}\n"


def test_a_broken_docker_config_is_named_and_not_quoted(cli, registry):
    name = registry.push("open:1", saying("open"))
    for config, cause in [
        ({"auths": "HUSH"}, b"line 1"),
        ({"auths": {registry.host: {"auth": "HUSH"}}}, b"base64"),
        ({"auths": {registry.host: {"identitytoken": "HUSH"}}}, b"identity tokens"),
        ({"credsStore": "absent"}, b"docker-credential-absent"),
    ]:
        configure(cli, **config)
        told = cli("image", "pull", name).stderr
        assert b"config.json" in told
        assert cause in told
        assert b"HUSH" not in told


def test_imports_take_a_tar_a_folder_or_a_stream(cli, server):
    image = saying("imported")
    files = layout({"1": image})
    for path, content in files.items():
        (cli.cwd / "layout" / path).parent.mkdir(parents=True, exist_ok=True)
        (cli.cwd / "layout" / path).write_bytes(content)
    archive = archive_of(files)
    (cli.cwd / "image.tar").write_bytes(archive)
    images, names = Images(**server.access), (f"127.0.0.1:1/app:{number}" for number in range(9))
    for source in ["layout", "image.tar", "-"]:
        name = next(names)
        assert name in cli.text("image", "import", source, "--name", name, input=archive)
    for source in [cli.cwd / "layout", str(cli.cwd / "image.tar"), io.BytesIO(archive)]:
        assert [each.id for each in images.import_archive(source, name=next(names))] == [image.id]
    assert [len(each.names) for each in images.list()] == [6]
    assert b"index.json" in cli("image", "import", ".", status=1).stderr
    with pytest.raises(errors.NotFound, match="absent"):
        images.import_archive(cli.cwd / "absent")


async def test_async_images(server, locked):
    images, told = AsyncImages(**server.access), []

    async def progress(done, total):
        told.append((done, total))

    image = await images.pull(locked, progress=progress, **CREDENTIALS)
    assert told[-1] == (len(saying("locked").layers[0]),) * 2
    assert await images.list() == [image]
    await images.remove(locked)
    assert await images.list() == []


def test_a_snapshot_is_named_and_used_as_an_image(cli, box, server):
    box.files.write("file", "kept")
    snapshot = box.snapshot()
    # In capitals, which no registry's image has.
    named = cli.text("snapshot", "--from", snapshot.id, "--name", "Template")
    assert Store(**server.access).get("Template").id == named
    assert box.store.name(snapshot, "Other").name == "Other"
    for name in ["Template", "Other"]:
        assert cli.text("run", "--image", name, "--", "cat", "file") == "kept"
    cli("snapshot", "--from", snapshot.id, status=2)

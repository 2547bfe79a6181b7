"""The cache, mounts, failures and cancelling, through each client."""

import asyncio
import bz2
import contextlib
import gzip
import io
import json
import lzma
import os

import pytest

from sandbank import AsyncImages, Images, Sandbox, Store, errors
from support import wait_until
from support.builds import Project, load_base
from support.cli import Cli
from support.data import member, sh, tar_of
from support.images import Image, busybox_layer, leftovers
from support.registry import Registry

RANDOM = "cat /proc/sys/kernel/random/uuid"


def test_a_step_runs_again_only_if_it_or_one_before_it_changed(project):
    def marks(**options):
        project.build(**options)
        return project.sh("cat /1 /2 /3").split()

    def same(old, new):
        return [one == other for one, other in zip(old, new, strict=True)]

    dockerfile = f"""FROM busybox:1
        RUN {RANDOM} >/1
        COPY early /
        RUN {RANDOM} >/2
        ARG LEVEL=0
        COPY late /
        RUN {RANDOM} >/3
    """
    project.write({"Dockerfile": dockerfile, "early": "1", "late": "1"})
    first, image = marks(), project.build()
    assert project.log.count("cached\n") == 5
    os.utime(project.folder / "early", (1, 1))
    project.write({"other": "1"})
    assert project.build(args={"HTTPS_PROXY": "elsewhere"}).id == image.id
    project.write({"late": "2"})
    assert same(first, second := marks()) == [True, True, False]
    assert same(second, marks(args={"LEVEL": "1"})) == [True, True, False]
    (project.folder / "early").chmod(0o600)
    assert same(first, marks()) == [True, False, False]
    assert same(first, fresh := marks(no_cache=True)) == [False] * 3
    assert marks() == fresh


def test_a_command_that_changes_nothing_is_cached_too(project):
    project.build("FROM busybox:1\nRUN echo same\nRUN echo same\n")
    assert project.log.count("\nsame\n") == 2
    project.build()
    assert project.log.count("cached\n") == 2


def test_steps_on_the_host_run_again_once_software_is_added(start_server, tmp_path):
    (library := tmp_path / "lib").mkdir()
    server = start_server(first=f"mount --bind {library} /usr/local/lib")
    project = Project(server, tmp_path / "project")
    for added, cached in [("one", 0), ("__pycache__", 1), ("two", 0)]:
        (library / added).touch()
        project.build("FROM host\nRUN true\n")
        assert project.log.count("cached\n") == cached, added


def test_a_build_cannot_take_the_name_of_the_base_that_it_pulls(start_server, tmp_path):
    with contextlib.closing(Registry(tmp_path)) as registry:
        project = Project(start_server(), tmp_path / "project")
        project.name = registry.push("app:1", Image(busybox_layer()))
        with pytest.raises(errors.InvalidArgument, match="is a pulled or imported image"):
            project.build(f"FROM {project.name}\nENV A=1\n")


def test_mounts_are_there_for_the_command_alone(project):
    project.write({"list": "a\n"})
    project.build("""
        FROM busybox:1 AS tools
        RUN mkdir /t && echo tool >/t/name
        FROM busybox:1
        RUN mkdir /etc/kept && echo own >/etc/kept/file
        RUN --mount=type=cache,target=/var/cache/pkg,sharing=locked \\
            --mount=type=bind,source=list,target=/in/list \\
            --mount=from=tools,src=/t,dst=/etc/kept --mount=type=tmpfs,target=/scratch \\
            cat /in/list >>/var/cache/pkg/seen && ln /var/cache/pkg/seen /seen \\
            && cat /etc/kept/* >/tool && touch /scratch/x
    """)
    project.write({"list": "b\n"})
    project.build()
    assert project.sh("cat /seen /tool /etc/kept/*").split() == ["a", "b", "tool", "own"]
    assert project.sh("ls -d /in /var /scratch 2>/dev/null || true") == ""


def test_a_secret_is_in_no_snapshot_and_no_key(project, server):
    dockerfile = """
        FROM busybox:1
        RUN --mount=type=secret,id=token --mount=type=secret,id=token,env=TOKEN \\
            --mount=type=secret,id=absent \\
            printf $TOKEN | cmp /run/secrets/token && echo ${#TOKEN} >/length \\
            && test ! -e /run/secrets/absent
        RUN --mount=type=secret,id=token --mount=type=tmpfs,target=/keys cp /run/secrets/* /keys
        RUN --mount=type=secret,id=token,target=/npmrc sed 1p /npmrc >/new && mv /new /npmrc
        USER app
        RUN --mount=type=secret,id=token,target=/etc/token,uid=77 grep -q . /etc/token
        RUN test ! -e /etc/token && test -z "$(ls -A /dev/shm)$TOKEN"
    """
    store, secrets = Store(**server.access), {"token": "hunter2-hunter2"}
    earlier = {snapshot.id for snapshot in store.list(all=True)}
    image = project.build(dockerfile, secrets=secrets)
    assert project.sh("cat /length; ls -d /run/secrets /etc/token 2>/dev/null || true") == "15"
    assert project.build(secrets={"token": "another"}).id == image.id
    with pytest.raises(errors.BuildFailed):
        project.build(dockerfile.replace("test ! -e /run", "test -e /run"), secrets=secrets)
    for snapshot in {snapshot.id for snapshot in store.list(all=True)} - earlier:
        store.export_tar(snapshot, tar := io.BytesIO())
        assert b"hunter2" not in tar.getvalue()
    assert "hunter2" not in server.log.read_text()


def test_another_secret_for_a_variable_runs_the_step_again(project):
    for id, length in [("a", "1"), ("b", "2")]:
        step = f"RUN --mount=type=secret,id={id},env=T echo ${{#T}} >/length"
        project.build(f"FROM busybox:1\n{step}\n", secrets={"a": "x", "b": "xx"})
        assert project.sh("cat /length") == length


def test_a_failed_build_leaves_a_snapshot_and_no_image(project, server):
    with pytest.raises(errors.BuildFailed) as caught:
        project.build("""
            FROM busybox:1
            WORKDIR /job
            ARG LEVEL=3
            RUN echo half >done; printf 'caf\\303'; sleep 0.1; printf '\\251' ; exit $LEVEL
        """)
    message = str(caught.value)
    assert "line 4" in message and "exited with 3" in message and message.endswith("café")
    assert caught.value.snapshot in message and project.log.endswith("café\n")
    with server.create(snapshot=caught.value.snapshot) as box:
        assert sh(box, "cat done; id -un; echo $LEVEL").split() == ["half", "root", "3"]
    assert all(project.name not in image.names for image in project.images.list())
    with pytest.raises(errors.BuildFailed):
        project.build()
    with pytest.raises(errors.BuildFailed) as caught:
        project.build("FROM busybox:1\nRUN echo 1 >/before\nCOPY missing /\n")
    assert Store(**server.access).files(caught.value.snapshot).read("/before") == "1\n"


FOREVER = "FROM busybox:1\nRUN echo started; sleep 600\n"


def test_output_streams_and_a_cancelled_build_has_stopped(project, server):
    async def cancel_midway():
        started, images = asyncio.Event(), AsyncImages(**server.access)

        async def note(text):
            if text.startswith("started"):
                started.set()

        task = asyncio.create_task(images.build(project.folder, "never", FOREVER, on_output=note))
        await asyncio.wait_for(started.wait(), 60)
        assert len(Sandbox.list(**server.access)) == 1
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_midway())
    assert Sandbox.list(**server.access) == []


def test_a_build_ends_with_its_client_or_its_server(start_server, tmp_path):
    server = load_base(start_server())
    (tmp_path / "Dockerfile").write_text(FOREVER)
    for victim in ["client", "server"]:
        with Cli(server.env, tmp_path).start("image", "build", "-t", "never") as build:
            assert b"started\n" in iter(build.stderr.readline, b"")
            if victim == "client":
                build.kill()
            else:
                server.kill()
                server = start_server(data_dir=server.data_dir)
        wait_until(lambda access=server.access: Sandbox.list(**access) == [])


def test_the_command_line(project, server):
    cli = Cli(server.env | {"FROM_ENV": "e", "KEY": "k"}, project.folder.parent)
    dockerfile = """FROM busybox:1 AS one
        ARG A FROM_ENV
        RUN --mount=type=secret,id=a --mount=type=secret,id=b echo $A$FROM_ENV$(cat /run/secrets/*)
        FROM one
        RUN echo oops; false
    """
    project.write({"other.Dockerfile": dockerfile, "key": "f"})
    where = ["-f", "context/other.Dockerfile", "context"]
    build = [
        "image",
        "build",
        "-t",
        "cli:1",
        *where,
        "--build-arg",
        "A=a",
        "--build-arg",
        "FROM_ENV",
    ]
    build += ["--secret", "id=a,src=context/key", "--secret", "id=b,env=KEY"]
    done = cli(*build, "--target", "one")
    assert b"\naefk\n" in done.stderr
    [listed] = [image for image in cli.json("image", "ls") if image["names"] == ["cli:1"]]
    assert listed["id"] == done.stdout.decode().strip() and listed["size"] > 100_000
    assert cli.text("run", "--image", "cli:1", "--", "sh", "-c", "echo $FROM_BASE") == "yes"

    said = cli(*build, status=1).stderr.decode()
    assert said.count("oops\n") == 1 and "line 5" in said
    advice = said.partition("to look inside: sandbank ")[2].split()
    assert cli.text(*advice, input=b"id -un") == "root"

    cli("image", "build", "-qt", "cli:1", "-f", "-", "context", input=b"FROM busybox:1")
    assert b"or imported" in cli("image", "build", "-t", "busybox:1", *where, status=1).stderr
    assert b"no Dockerfile" in cli("image", "build", "-t", "x", "context", status=1).stderr
    cli("image", "rm", "cli:1")
    assert all(one["name"] != "cli:1" for one in cli.json("snapshot", "--list"))


def test_plain_http_with_a_tar(server):
    tar = tar_of(member(".dockerignore", b"b"), member("a", b"1"), member("b", b"2"))
    context = server.call("PUT", "/api/v1/folders", b"{}\n" + tar).json()["snapshot"]
    dockerfile = "FROM busybox:1\nCOPY ? /c/\nRUN ls c"
    asked = {"name": "http", "context": context, "dockerfile": dockerfile}
    reply = server.call("POST", "/api/v1/images/build", asked)
    events = [json.loads(line) for line in reply.body.splitlines() if b"keepalive" not in line]
    assert [event["kind"] for event in events] == ["step"] * 3 + ["output", "done"]
    assert (events[3]["text"], events[4]["image"]["names"]) == ("a\n", ["http"])
    assert "/api/v1/images/build" in server.call("GET", "/api/v1/openapi.json").json()["paths"]


def test_tenants_have_their_own_builds_caches_and_quotas(server, tmp_path):
    ann, bob = (Project(server.tenant(name), tmp_path) for name in ["ann", "bob"])
    bob.name = ann.name
    dockerfile = f"FROM busybox:1\nRUN --mount=type=cache,target=/c {RANDOM} >>/c/a; cp /c/a /\n"
    image = ann.build(dockerfile)
    assert image.id not in [one.id for one in bob.images.list()]
    with pytest.raises(errors.NotFound):
        bob.images.remove(image.id)
    bob.build(dockerfile)
    assert len({*ann.sh("cat /a").split(), *bob.sh("cat /a").split()}) == 2
    assert len(bob.sh("cat /a").split()) == 1
    bob.images.remove(bob.name)
    assert ann.sh("echo there") == "there"

    noisy = "FROM busybox:1\nRUN head -c 2000000 /dev/urandom >/noise\nRUN true\n"
    for name, quota in [("poor", {"snapshot_bytes": 1_000_000}), ("idle", {"sandboxes": 0})]:
        with pytest.raises(errors.LimitExceeded, match="quota"):
            Project(server.tenant(name, **quota), tmp_path).build(noisy)


def test_a_build_counts_in_the_quota_once_its_steps_are_gone(server, tmp_path):
    tenant = server.tenant("thrifty", snapshot_bytes=3_000_000)
    first, twin, second = (Project(tenant, tmp_path) for _ in range(3))
    noisy = "FROM busybox:1\nRUN head -c 2000000 /dev/urandom >/noise\n"
    first.build(noisy)
    first.build(noisy + "ENV A=1\n")
    twin.build(noisy)
    Store(**tenant.access).prune()
    second.build("FROM busybox:1\nRUN true\n")
    with pytest.raises(errors.LimitExceeded, match="quota"):
        second.build(noisy)
    Store(**tenant.access).prune()
    first.images.remove(first.name)
    twin.images.remove(twin.name)
    second.build(noisy)


def test_prune_takes_the_cache_and_replaced_builds(start_server, tmp_path):
    server = load_base(start_server())
    project, store = Project(server, tmp_path), Store(**server.access)
    dockerfile = "FROM busybox:1\nRUN --mount=type=cache,target=/c echo 1 >>/c/a; cp /c/a /\n"
    old, new = project.build(dockerfile), project.build(no_cache=True)
    listed = [(one.id, one.names) for one in project.images.list()[:2]]
    assert listed == [(new.id, [project.name]), (old.id, [])]
    assert store.prune().kept == []
    assert [one.id for one in store.list(all=True)] == [new.id]
    assert project.sh("cat /a").split() == ["1", "1"]
    project.build()
    assert project.sh("cat /a") == "1"


@pytest.mark.parametrize("user", ["subordinate", "single"])
def test_without_root(start_server, tmp_path, user):
    project = Project(load_base(start_server(user=user)), tmp_path)
    project.write({"a": "1\n"})
    dockerfile = """
        FROM busybox:1
        WORKDIR /app
        COPY a .
        RUN --mount=type=cache,target=/root/.cache --mount=type=secret,id=s \\
            cat a /run/secrets/s >>/root/.cache/b && cp /root/.cache/b .
    """
    project.build(dockerfile, secrets={"s": "2\n"})
    project.write({"a": "3\n"})
    project.build(secrets={"s": "4\n"})
    assert project.sh("cat b").split() == ["1", "2", "3", "4"]
    for line in ["COPY a /usr/bin/", "COPY a /usr/bin/", "RUN touch /etc/a"]:
        with pytest.raises(errors.SandbankError, match=r"line 2: .* root"):
            project.build(f"FROM busybox:1\n{line}\n")


def test_a_root_filesystem_is_imported_as_an_image(server):
    images = Images(**server.access)
    many = [member(f"./srv/{number}") for number in range(30)]
    tar = tar_of(*many, member("./own", b"1", uid=77), member("./etc/os-release", b"plain"))
    forms = [tar, gzip.compress(tar), lzma.compress(tar), bz2.compress(tar)]
    assert len({images.import_archive(io.BytesIO(form), name="plain")[0].id for form in forms}) == 1
    with server.create("plain") as box:
        assert box.files.read("/etc/os-release") == "plain" and box.files.stat("/own").uid == 77
    cli = Cli(server.env, None)
    cli("image", "import", "-", "--name", "shell:1", input=busybox_layer())
    assert cli.text("run", "--image", "shell:1", "--", "sh", "-c", "id -un") == "user"
    with pytest.raises(errors.Corrupt):
        images.import_archive(io.BytesIO(busybox_layer()[:100_000]), name="cut")
    assert leftovers(server) == []

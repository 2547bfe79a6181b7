"""The user, folder and variables that an image or a template gives, and sandboxes without sudo."""

import asyncio
import io
import json

import pytest

from sandbank import Grant, Images, S3Mount, Sandbox, Secret, Service, Store, Volume, errors
from sandbank.openai_agents import SandbankSandboxClient, SandbankSandboxClientOptions
from support.cli import Cli
from support.data import member, sh, tar_of
from support.images import Image, busybox_layer, folder, saved_by_new_docker
from support.provider import started
from support.vercel import Project

ACCOUNTS = tar_of(
    member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:77:78::/home/app:/bin/sh\n"),
    member("etc/group", b"apps:x:78:\nstaff:x:50:\n"),
    folder("srv/app", uid=77, gid=78),
    folder("home/app", uid=77, gid=78),
    # E2B's SDK starts each command through it.
    member("usr/bin/bash", b'#!/bin/sh\nexec sh "$@"\n', mode=0o755),
)
WHO = "id -un; pwd"


def load(server, name, **settings):
    image = Image(busybox_layer(), ACCOUNTS, **settings)
    Images(**server.access).import_archive(io.BytesIO(saved_by_new_docker(name, image)))
    return name


def exported(server, snapshot):
    Store(**server.access).export_tar(snapshot, into := io.BytesIO())
    return into.getvalue()


@pytest.fixture(scope="module")
def server(start_lasting_server):
    return start_lasting_server()


@pytest.fixture(scope="module")
def app(server):
    return load(server, "app:1", User="app", WorkingDir="/srv/app", Env=["MODE=image"])


def test_commands_and_file_calls_follow_the_image(server, app):
    with server.create(app, track=True) as box:
        assert (box.info().user, box.info().cwd) == ("app", "/srv/app")
        assert sh(box, f"{WHO}; echo $HOME").split() == ["app", "/srv/app", "/home/app"]
        written = box.files.write("sub/a", "one")
        assert (written.path, written.owner) == ("/srv/app/sub/a", "app")
        assert box.files.rename("sub/a", "sub/b").path == "/srv/app/sub/b"
        assert sh(box, "cat b", cwd="sub") == "one"
        assert sh(box, WHO, user="root", cwd="/").split() == ["root", "/"]

        before = box.snapshot()
        box.files.write("sub/b", "two")
        assert [change.path for change in box.diff(before, root="sub")] == ["/srv/app/sub/b"]
        assert "+++ b/sub/b" in box.patch(before)
        assert box.store.files(before).read("sub/b") == "one"
        assert box.restore(before, paths=["sub/b"]).changed == 1
        assert len(box.log("sub/b")) == 3
        with box.fork() as fork:
            assert sh(fork, f"{WHO}; cat sub/b").split() == ["app", "/srv/app", "one"]


def test_every_door_follows_the_image(server, app, e2b_of, tmp_path):
    import e2b

    with e2b_of(server).in_this_process(), e2b.Sandbox.create(app) as sbx:
        assert sbx.commands.run(WHO).stdout.split() == ["app", "/srv/app"]
        assert sbx.files.write("a", "text").path == "/srv/app/a"
        assert sbx.files.write("~/b", "text").path == "/home/app/b"
        assert sbx.files.get_info("a").owner == "app"
    with Project(server).tidy_client() as client:
        box = client.create_sandbox(image=app)
        box.fs.write_text("a", "text")
        ran = box.run_process("sh", ["-c", f"{WHO}; cat a"], capture_output=True)
        assert ran.stdout.split() == ["app", "/srv/app", "text"]
    cli = Cli(server.env, tmp_path)
    assert cli.text("run", "--image", app, "--", "sh", "-c", WHO).split() == ["app", "/srv/app"]
    (tmp_path / "mine").write_text("text")
    made = cli.text("create", "--image", app, "--user", "root", "--cwd", "/opt/new")
    cli("cp", "mine", f"{made}:")
    assert cli.text("ls", made).split()[-1] == "mine"
    assert cli.text("exec", made, "--", "stat", "-c%U", "/opt/new/mine") == "root"
    cli("rm", made)


def test_an_image_tells_its_settings(server, app):
    [info] = [info for info in Images(**server.access).list() if info.user == "app"]
    assert (info.cwd, info.env, info.cmd) == ("/srv/app", {"MODE": "image"}, [])


def test_mounts_and_exclusions_start_at_the_images_folder(start_server, minio, tmp_path):
    server = start_server(config=f"[[grants]]\npath = {json.dumps(str(tmp_path))}")
    (tmp_path / "granted").touch()
    tmp_path.chmod(0o755)
    keys = {"access_key_id": minio.key, "secret_access_key": minio.secret}
    bucket = S3Mount(minio.name, prefix="settings", endpoint_url=minio.url, **keys)
    box = server.create(
        load(server, "odd:1", User="app", WorkingDir="/srv/[app]"),
        grants=[Grant(tmp_path, "out/grant")],
        volumes={"volume": Volume.create("first", **server.access)},
        mounts={"bucket": bucket},
    )
    assert box.mount("later", bucket).path == "/srv/[app]/later"
    assert sh(box, "echo * out/*/*") == "bucket later out volume out/grant/granted\n"
    box.flush("later")
    box.unmount("later")
    box.stop()
    assert list(box.set_volumes({"moved": "first"}).volumes) == ["/srv/[app]/moved"]
    box.resume()
    sh(box, "touch new out/key out/kept")
    snapshot = box.snapshot(exclude=["out/key"])
    assert list(map(box.store.files(snapshot).exists, ["out/key", "out/kept"])) == [False, True]


def test_copies_go_to_the_images_folder(server, app, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a").write_text("a")
    (tmp_path / "b").write_text("b")
    cli, copies = Cli(server.env, tmp_path), ["--copy", "src", "--copy", "b", "--copy", "src:sub"]
    with server.create(app, cwd="inner") as box:
        box.snapshot("inner")
    for options, folder_ in [
        (["--image", app], "/srv/app"),
        (["--image", "inner", "--cwd", "new"], "/srv/app/inner/new"),
        (["--cwd", "/opt/mine"], "/opt/mine"),
    ]:
        with Sandbox.connect(cli.text("create", *options, *copies), **server.access) as box:
            assert sh(box, "touch a new; cat a b sub/a; pwd") == f"aba{folder_}\n"
    cli("run", "--image", app, "--copy", "src", "--copy-back", "--", "sh", "-c", "pwd >a")
    assert (tmp_path / "src/a").read_text() == "/srv/app\n"
    with pytest.raises(errors.NotADirectory, match="/etc/passwd is not a folder"):
        server.create(cwd="/etc/passwd")


def test_the_agents_sdk_acts_as_the_images_user(server, app):
    async def who():
        client = SandbankSandboxClient(**server.access)
        session = await started(client, options=SandbankSandboxClientOptions(image=app))
        result = await session.exec("touch new && id -un")
        await client.delete(session)
        return result.stdout

    assert asyncio.run(who()) == b"app\n"


@pytest.mark.parametrize(
    ("user", "ids"),
    [("app:staff", "77 50"), ("77:50", "77 50"), ("77", "77 78"), ("4321", "4321 0")],
)
def test_each_form_of_user_gets_a_folder_to_write_in(server, user, ids):
    with server.create(load(server, "forms:1", User=user, WorkingDir="/")) as box:
        assert sh(box, "echo $(id -u) $(id -g) $PWD; touch new") == f"{ids} /workspace\n"


def test_a_missing_folder_is_made_and_a_missing_user_is_named(server, app):
    with server.create(app, cwd="deep/er") as box:
        assert sh(box, "touch new; pwd") == "/srv/app/deep/er\n"
    with pytest.raises(errors.InvalidArgument, match="nobody-here"):
        server.create(app, user="nobody-here")
    with pytest.raises(errors.SandbankError, match=r"cwd.*/etc/passwd"):
        server.create(app, cwd="/etc/passwd")
    broken = load(server, "broken:1", User="ghost")
    with pytest.warns(UserWarning, match="ghost"), server.create(broken) as box:
        assert sh(box, "id -un") == "user\n"


def test_a_server_with_a_single_id_keeps_its_one_user(lasting_server_of):
    server = lasting_server_of("single")
    rooted = load(server, "rooted:1", User="root", WorkingDir="/srv/app", Cmd=["sleep", "600"])
    with pytest.warns(UserWarning, match="root"), server.create(rooted, entrypoint=True) as box:
        assert sh(box, WHO).split() == ["user", "/srv/app"]
        assert box.services()["entrypoint"].state == "ready"


def test_what_the_first_release_stored_stays_as_it_was(start_server):
    server, settings = start_server(), {"User": "app", "WorkingDir": "/srv/app"}
    name = load(server, "old:1", **settings)
    server.stop()
    [path] = server.data_dir.glob("images/oci-*/image.json")
    stored = json.loads(path.read_text())
    del stored["settings"]
    path.write_text(json.dumps(stored))

    server = start_server(data_dir=server.data_dir)
    old = server.create(name)
    load(server, name, **settings)
    server.stop()
    server = start_server(data_dir=server.data_dir)
    old = Sandbox.connect(old.id, **server.access)
    assert sh(old, WHO).split() == sh(old.fork(), WHO).split() == ["user", "/workspace"]
    assert sh(server.create(name), WHO).split() == ["app", "/srv/app"]


def test_a_template_keeps_its_settings_through_an_export(server, start_server):
    env = {"MODE": "mine", "PATH": "/opt/bin:/usr/bin:/bin"}
    services = {
        "note": Service("echo $MODE $OWN >noted; sleep 600", "test -s noted", env={"OWN": "1"})
    }
    with server.create(env=env, user="root", cwd="/srv/x", services=services) as box:
        box.files.remove("noted")
        template = box.snapshot("kept")
    assert (template.env, template.user, template.cwd) == (env, "root", "/srv/x")
    assert template.services == services
    other = start_server()
    Store(**other.access).import_tar(io.BytesIO(exported(server, template)))
    for where in server, other:
        with where.create("kept") as box:
            found = sh(box, f"{WHO}; cat noted; echo $PATH | cut -d: -f1").split()
            assert found == ["root", "/srv/x", "mine", "1", "/opt/bin"]
    with server.create("kept", user="user", cwd="/tmp", env={"MODE": "new"}) as box:
        found = sh(box, f"{WHO}; cat /srv/x/noted; stat -c%U /srv/x/noted").split()
        assert found == ["user", "/tmp", "new", "1", "root"]
        box.update(env={"PATH": None})
        with server.create(snapshot=box.snapshot()) as unnamed:
            assert sh(unnamed, f"{WHO}; echo $MODE").split() == ["user", "/tmp", "mine"]


def test_a_snapshot_leaks_no_variable(server, tmp_path):
    risky = {"OPENAI_API_KEY": "hush-1", "DB": "postgres://app:hush-2@db/app"}
    env = {"MODE": "plain", **risky}
    services = {"idle": Service("sleep 600", env={"PGPASSWORD": "hush-3"})}
    secrets = {"HELD": Secret("hush-4-value", hosts=["api.test"])}
    with server.create(env=env, services=services, secrets=secrets) as box:
        box.update(env={"HEADER": sh(box, "printf 'x %s' $HELD")})
        unnamed, named = box.snapshot(), box.snapshot("screened")
        chosen = box.snapshot("chosen", keep_env=["DB", "HEADER"])
        with box.fork() as fork:
            assert sh(fork, "echo $OPENAI_API_KEY") == "hush-1\n"
            assert fork.snapshot("of-fork").withheld == named.withheld
        told = Cli(server.env, tmp_path)("snapshot", box.id, "--name", "told").stderr
        assert b"DB, OPENAI_API_KEY, PGPASSWORD" in told
    assert (unnamed.env, named.env) == ({}, {"MODE": "plain"})
    assert chosen.env == {"MODE": "plain", "DB": risky["DB"]}
    Store(**server.access).delete(chosen)
    everything = server.call("GET", "/api/v1/snapshots?all=true").body
    assert b"hush" not in everything + exported(server, named)


def test_a_snapshot_takes_the_settings_that_it_is_given(server, app):
    with server.create(app) as box:
        take = f"/api/v1/sandboxes/{box.id}/snapshots"
        settings = {"env": {"GPG_KEY": "public"}, "cwd": "/tmp"}
        assert server.call("POST", take, {"name": "given", "settings": settings}).status == 200
        assert server.call("POST", take, {"settings": {"cwd": "relative"}}).status == 400
    with server.create("given") as box:
        found = sh(box, f"{WHO}; echo $MODE $GPG_KEY").split()
        assert found == ["app", "/tmp", "image", "public"]
        assert box.snapshot("again").withheld == []


def test_without_sudo_only_the_caller_is_root(server):
    with server.create(sudo=False, nested=True) as box:
        box.files.write("/root/answers", "42", user="root", mode=0o600)
        sh(box, "cp /usr/bin/cat /opt/cat; chmod 4755 /opt/cat", user="root")
        sh(box, "cp /usr/bin/cat /opt/able; setcap cap_dac_override+p /opt/able", user="root")
        tries = ["sudo cat", "/opt/cat", "/opt/able", "unshare -r cat", "su root -c 'cat $0'"]
        with box.fork() as fork, server.create(snapshot=box.snapshot()) as later:
            for one in box, fork, later:
                assert not one.info().sudo
                for way in tries:
                    result = one.run(f"{way} /root/answers")
                    assert (result.exit_code != 0, result.stdout) == (True, ""), way
                assert sh(one, "sudo cat /root/answers", user="root") == "42"
        assert "without sudo" in box.run("sudo true").stderr
        assert box.run("sudo -u user /opt/cat /root/answers", user="root").stdout == ""
        with pytest.raises(errors.PermissionDenied):
            box.files.read("/root/answers")
        with server.create(snapshot=box.snapshot(), sudo=True) as opened:
            assert sh(opened, "/opt/cat /root/answers") == "42"


def test_without_sudo_the_default_user_is_not_root(server, tmp_path):
    with pytest.raises(errors.InvalidArgument, match="cannot be root"):
        server.create(user="root", sudo=False)
    rooted = load(server, "rooted:1", User="root")
    with pytest.warns(UserWarning, match="root"), server.create(rooted, sudo=False) as box:
        assert sh(box, "id -un") == "user\n"
    (tmp_path / "m.yaml").write_text("sudo: no\ncwd: /tmp/task\n")
    cli = Cli(server.env, tmp_path)
    assert cli.text("run", "--manifest", "m.yaml", "sh", "-c", "sudo id || pwd") == "/tmp/task"
    cli("run", "--no-sudo", "sudo", "true", status=1)


def test_a_folder_that_the_user_cannot_enter_is_named(server, tmp_path):
    with pytest.warns(UserWarning, match="cannot enter /root"), server.create(cwd="/root") as box:
        told = Cli(server.env, tmp_path)("exec", box.id, "id", status=125).stderr
        assert b"cannot enter the folder /root" in told and b"name a program" not in told
        assert box.run("pwd", user="root").stdout == "/root\n"


def test_without_sudo_a_copied_file_does_not_open_the_folder_that_it_lands_in(server, tmp_path):
    (tmp_path / "file").touch()
    copies = ["--copy", "file:/etc/file", "--copy", "file:/etc/new/file"]
    owners = ["stat", "-c", "%U", "/etc", "/etc/file", "/etc/new", "/etc/new/file"]
    found = Cli(server.env, tmp_path).text("run", "--no-sudo", *copies, *owners)
    assert found.split() == ["root", "user", "user", "user"]

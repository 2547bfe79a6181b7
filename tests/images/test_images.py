"""Sandboxes that stand on OCI images, and their history."""

import contextlib
import io
import os
import struct

import pytest

from sandbank import Images, Sandbox, Store, errors
from support.cli import Cli
from support.data import member, names, sh, tar_of
from support.history import kinds
from support.images import (
    MUSL,
    Image,
    busybox_layer,
    folder,
    saved_by_new_docker,
    saved_by_old_docker,
    saying,
    symlink,
)
from support.registry import Registry

CHANGES = "echo new >new; sudo sh -c 'rm /app/gone; echo edit >>/app/kept; mv /app/sub /moved'"
CHECK = "cat new /app/kept /moved/file; ls /app; echo $GREETING"
CHECKED = ["new", "kept", "edit", "sub", "kept", "hello=world"]


@pytest.fixture(scope="module")
def app():
    every = struct.pack("<5I", 0x02000001, 0xFFFFFFFF, 0, 0xFF, 0).decode(errors="surrogateescape")
    with open("/bin/busybox", "rb") as busybox:
        capable = {"mode": 0o755, "pax_headers": {"SCHILY.xattr.security.capability": every}}
        cat = member("capable/cat", busybox.read(), **capable)
    files = tar_of(
        member("etc/passwd", b"root:x:0:0::/root:/bin/ash\nnode:x:1000:1000::/n:/bin/sh\n"),
        member("etc/group", b"node:x:1000:\nstaff:x:50:user"),
        symlink("etc/resolv.conf", "/run/absent"),
        folder("workspace", mode=0o700),
        member("app/kept", b"kept\n"),
        member("app/gone"),
        member("app/sub/file", b"sub\n"),
        member("opt/bin/tool", b"#!/bin/sh\necho tool\n", mode=0o755),
        cat,
    )
    env = ["PATH=/opt/bin:/bin", "GREETING=hello=world", "HOME=/root"]
    settings = {"Entrypoint": ["false"]}
    return Image(busybox_layer(), files, Env=env, **settings)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry


@pytest.fixture(scope="module")
def name(registry, app):
    return registry.push("app:1", app)


@pytest.fixture(scope="module")
def server(start_lasting_server):
    return start_lasting_server()


@pytest.fixture
def box(server, name):
    with server.create(image=name) as box:
        yield box


def load(server, archive):
    return Images(**server.access).import_archive(io.BytesIO(archive))


def test_commands_run_as_user_with_the_images_environment(server, name, box):
    found = sh(box, "id; pwd; echo $HOME $GREETING; tool; touch new ~/new /tmp/new").splitlines()
    assert found[0].startswith("uid=1000(user) gid=1000(user) groups=50(staff)")
    assert found[1:] == ["/workspace", "/home/user hello=world", "tool"]
    assert box.run(["tool"]).stdout == "tool\n"
    assert "musl libc" in box.run([f"/{MUSL}"]).stderr
    assert sh(box, "cat /etc/resolv.conf; hostname -i").split()[::2] == ["nameserver", "127.0.0.1"]
    with server.create(image=name, env={"GREETING": "mine"}) as other:
        assert sh(other, "echo $GREETING; tool; ls").split() == ["mine", "tool"]


def test_a_program_gets_those_of_its_capabilities_that_root_has(box):
    held = "/proc/self/status | grep CapEff"
    assert sh(box, f"/capable/cat {held}") == sh(box, f"sudo cat {held}") != sh(box, f"cat {held}")


@pytest.mark.parametrize("user", [None, "user"])
def test_without_sudo_the_images_own_name_for_user_is_told(server, name, user):
    with pytest.warns(UserWarning, match="user is a second name for node"):
        server.create(image=name, sudo=False, user=user).delete()


def test_sudo_needs_nothing_from_the_image(box):
    script = (
        "sudo id -un; sudo -u node id -u; sudo -i pwd; sudo -D /app -g staff sh -c 'pwd; id -g'"
    )
    assert sh(box, script).split() == ["root", "1000", "/root", "/app", "50"]
    script = "sudo env | grep -c GREETING || :; sudo -E tool; sudo A=1 sh -c 'echo $A $SUDO_USER'"
    assert sh(box, script).split() == ["0", "tool", "1", "user"]
    sh(box, "printf 'echo \"[$1]\" $#' >bare; chmod +x bare")
    assert sh(box, "sudo ./bare '' b") == "[] 2\n"
    assert box.run("sudo sh -c 'exit 7'").exit_code == 7
    assert "cannot run absent: No such file" in box.run("sudo absent").stderr
    sh(box, "echo ann:x:7:7::/:/bin/sh | sudo tee -a /etc/passwd")
    assert "may use sudo" in box.run("sudo id", user="ann", cwd="/").stderr
    sh(box, "echo sudo:x:27:ann | sudo tee -a /etc/group")
    assert sh(box, "sudo id -u", user="ann", cwd="/") == "0\n"


def test_files_need_no_shell(server):
    [info] = load(server, saved_by_old_docker("localhost/bare:1", saying("bare")))
    with server.create(image=info.id) as box:
        before = box.snapshot()
        box.files.write("a/b.txt", "text")
        assert (box.files.read("a/b.txt"), names(box)) == ("text", ["a"])
        assert kinds(box.diff(before)) == {"/workspace/a": "added", "/workspace/a/b.txt": "added"}
        assert box.run(["sudo", "-l"]).stdout == "(ALL : ALL) NOPASSWD: ALL\n"
        with pytest.raises(errors.NotFound, match="shell"):
            box.run("true")


def test_diffs_forks_and_restores(server, box):
    before = box.snapshot()
    sh(box, CHANGES)
    assert kinds(box.diff(before)) == {
        "/app/kept": "modified",
        **dict.fromkeys(["/app/gone", "/app/sub", "/app/sub/file"], "removed"),
        **dict.fromkeys(["/moved", "/moved/file", "/workspace/new"], "added"),
    }
    assert Store(**server.access).files(before).read("/app/kept") == "kept\n"
    with box.fork() as fork:
        assert sh(fork, CHECK).split() == CHECKED
    box.restore(before)
    assert (box.diff(before), names(box, "/app")) == ([], ["gone", "kept", "sub"])


def test_a_named_snapshot_is_a_template(server, box):
    sh(box, CHANGES)
    Store(**server.access).name(box.snapshot(), "Template")
    with server.create(image="Template") as made:
        assert sh(made, CHECK).split() == CHECKED


def test_a_sandbox_keeps_its_image_through_a_restart_and_a_moved_name(start_server, app):
    server = start_server()
    load(server, saved_by_new_docker("localhost/app:1", app))
    box = server.create(image="localhost/app:1")
    sh(box, CHANGES)
    load(server, saved_by_new_docker("localhost/app:1", saying("newer")))
    listed = Images(**server.access).list()
    server.kill()
    again = start_server(data_dir=server.data_dir)
    assert Images(**again.access).list() == listed
    with pytest.raises(errors.Busy):
        Images(**again.access).remove(app.id, force=True)
    box = Sandbox.connect(box.id, **again.access)
    box.resume()
    assert sh(box, CHECK).split() == CHECKED


def test_an_image_under_snapshots_goes_only_by_force(start_server, app):
    server = start_server()
    images, archive = Images(**server.access), saved_by_old_docker("localhost/app:1", app)
    load(server, archive)
    with server.create(image="localhost/app:1") as box:
        sh(box, CHANGES)
        snapshot = box.snapshot()
        assert Store(**server.access).files(snapshot).read("new") == "new\n"
    with pytest.raises(errors.Busy, match="snapshot"):
        images.remove("localhost/app:1")
    images.remove("localhost/app:1", force=True)
    assert list(server.data_dir.glob("images/oci-*")) == []
    with pytest.raises(errors.NotFound, match="pull or import"):
        server.create(snapshot=snapshot)
    load(server, archive)
    with server.create(snapshot=snapshot) as box:
        assert sh(box, CHECK).split() == CHECKED


def test_a_second_server_fetches_the_very_image(start_server, registry, app, tmp_path):
    first, second = (start_server(config=f'store = "{tmp_path.as_uri()}"') for _ in range(2))
    with first.create(image=registry.push("moving:1", app)) as box:
        sh(box, CHANGES)
        snapshot = box.snapshot()
    registry.push("moving:1", saying("newer"))
    with second.create(snapshot=snapshot) as box:
        assert sh(box, CHECK).split() == CHECKED
        assert box.diff(snapshot) == []
    assert [(info.id, info.names) for info in Images(**second.access).list()] == [(app.id, [])]


def test_an_export_fits_the_same_image_however_it_came(server, box, start_server, app):
    sh(box, CHANGES)
    exported = io.BytesIO()
    Store(**server.access).export_tar(box.snapshot(), exported)
    other = start_server()
    load(other, saved_by_old_docker("localhost/another:name", app))
    snapshot = Store(**other.access).import_tar(io.BytesIO(exported.getvalue()))
    with other.create(snapshot=snapshot) as copy:
        assert sh(copy, CHECK).split() == CHECKED

    def tree(server):
        top = server.data_dir / f"images/oci-{app.id.removeprefix('sha256:')}/fs"
        found = {path.relative_to(top): os.lstat(path) for path in [top, *top.rglob("*")]}
        return {path: (s.st_mode, s.st_uid, s.st_gid, s.st_mtime_ns) for path, s in found.items()}

    assert tree(server) == tree(other)


def test_the_command(start_server, name, app, tmp_path):
    cli = Cli(start_server().env, tmp_path)
    assert cli.text("run", "--image", name, "--", "tool") == "tool"
    (tmp_path / "saved.tar").write_bytes(saved_by_new_docker("localhost/saved:1", app))
    cli("image", "import", "saved.tar")
    assert "localhost/saved:1" in cli.text("image", "ls")
    cli("image", "rm", name, "localhost/saved:1")
    assert cli.json("image", "ls") == []

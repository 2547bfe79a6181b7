"""Hosts that differ from the usual, made in a mount namespace or a cgroup of the server's own."""

import re
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from sandbank import Sandbox, errors
from support import wait_until
from support.data import MIB, sh


def test_forks_keep_hard_links_where_usr_is_an_overlay(start_server, tmp_path):
    as_in_a_container = f"mount -t overlay -o lowerdir=/usr:{tmp_path} overlay /usr"
    server = start_server(first=as_in_a_container)
    with server.create() as box:
        sh(box, "mkdir d; echo 1 >d/a; ln d/a d/b; ln d/a /tmp/c; touch -d 2020-01-01 d")
        before, fork = box.snapshot(), box.fork()
        assert fork.diff(before) == []
        assert sh(fork, "stat -c %y d") == sh(box, "stat -c %y d")
        assert sh(fork, "echo 2 >>d/b; cat d/a") == "1\n2\n"
        assert sh(box, "cat d/a") == "1\n"
    server.stop()
    server = start_server(first=as_in_a_container, data_dir=server.data_dir)
    assert sh(Sandbox.connect(fork.id, **server.access), "cat /tmp/c") == "1\n2\n"


# Python's own `mmap` would keep a descriptor open.
STORE_EACH_LINE = """
import ctypes, os, sys
mmap = ctypes.CDLL(None).mmap
mmap.restype = ctypes.c_void_p
file = os.open("mapped", os.O_RDWR)
memory = mmap(None, 4, 3, 1, file, 0)
os.close(file)
for line in sys.stdin.buffer:
    ctypes.memmove(memory, line, 4)
    print(flush=True)
"""


def test_stores_to_a_mapping_are_seen_in_a_data_folder_on_an_overlay(start_server, open_folder):
    as_in_a_container = f"""cd {open_folder}; mkdir lower upper work merged
        chown --reference=. upper
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged"""
    data_dir = open_folder / "merged/data"
    with start_server(first=as_in_a_container, user="single", data_dir=data_dir).create() as box:
        box.files.write("mapped", "zero")
        command = box.start(["python3", "-Bc", STORE_EACH_LINE], stdin=True)
        output = command.output()
        for word in ["1111", "2222", "3333"]:
            command.send(word + "\n")
            next(output)
            box.run("sleep 0.05")  # Until the file's times are old enough to be trusted.
            assert box.store.files(box.snapshot()).read("mapped") == word


def test_a_failed_mount_quotes_the_kernel_and_the_server_is_not_ready(start_server, tmp_path):
    # An overlay cannot be the upper folder of another.
    for name in ["lower", "upper", "work", "data/sandboxes"]:
        (tmp_path / name).mkdir(parents=True)
    layers = "lowerdir=lower,upperdir=upper,workdir=work"
    unfit = f"cd {tmp_path}; mount -t overlay -o {layers} overlay data/sandboxes"
    server = start_server(first=unfit, data_dir=tmp_path / "data")
    assert server.call("GET", "/health").status == 200
    assert server.call("GET", "/ready").status == 503
    with pytest.raises(errors.Unsupported, match=r"the kernel says .*not supported as upperdir"):
        server.create()


def test_the_server_is_ready_again_once_sandboxes_can_start(start_server):
    server = start_server(config="spare_sandboxes = 0")
    assert server.call("GET", "/ready").status == 204
    assert Sandbox.list(**server.access) == []
    folder = server.data_dir / "sandboxes"
    subprocess.run(["chattr", "+i", folder], check=True)
    try:
        with pytest.raises(errors.PermissionDenied):
            server.create()
        assert server.call("GET", "/ready").status == 503
    finally:
        subprocess.run(["chattr", "-i", folder], check=True)
    wait_until(lambda: server.call("GET", "/ready").status == 204)


@pytest.fixture
def small_cgroup():
    """A cgroup of 512 MiB, as a container has."""
    own, name = Path("/proc/self/cgroup").read_text(), f"container-{secrets.token_hex(4)}"
    if found := re.search(r":memory:(.*)", own):
        limit = Path(f"/sys/fs/cgroup/memory{found[1]}", name, "memory.limit_in_bytes")
    else:
        limit = Path("/sys/fs/cgroup", name, "memory.max")
    limit.parent.mkdir()
    limit.write_text(str(512 * MIB))
    yield limit.parent
    remove = ["find", limit.parent, "-depth", "-type", "d", "-delete"]
    wait_until(lambda: subprocess.run(remove, check=False).returncode == 0)


def test_memory_follows_the_containers_limit(small_cgroup, start_server):
    server = start_server(first=f"echo $$ >{small_cgroup}/cgroup.procs")
    with server.create() as neighbour, server.create(memory="2 GiB") as greedy:
        assert neighbour.info().memory == 256 * MIB
        bystander = neighbour.start("cat", stdin=True)
        # Less than the container has, but more than it can spare.
        assert greedy.run("dd if=/dev/zero of=/dev/null bs=400M count=1").out_of_memory
        bystander.close_stdin()
        assert bystander.wait().exit_code == 0


def test_what_an_ordinary_user_cannot_read_in_usr_is_not_there(start_server, tmp_path):
    usr = tmp_path / "usr"
    for name, mode in [("etc/key", 0o600), ("etc/public", 0o644), ("closed/inner", 0o644)]:
        (usr / "local" / name).parent.mkdir(parents=True, exist_ok=True)
        (usr / "local" / name).write_text("secret")
        (usr / "local" / name).chmod(mode)
    (usr / "local/closed").chmod(0o750)
    (usr / "local/covered").mkdir()
    (usr / "local/covered/key").touch(0o600)
    # A /usr with only these files, on a filesystem whose owners can be mapped.
    for program in ["busybox", "sh"]:
        (usr / "bin").mkdir(exist_ok=True)
        shutil.copy("/bin/busybox", usr / "bin" / program)
    libraries = [Path("/usr", name) for name in ["lib", "lib64"]]
    script = "".join(
        f"mkdir {usr / folder.name}; mount --bind {folder} {usr / folder.name}; "
        for folder in libraries
    )
    script += f"mount -t tmpfs none {usr}/local/covered;"
    server = start_server(first=f"{script} mount --rbind {usr} /usr; PATH=/nowhere")

    def shown(box):
        find = ["busybox", "find", "/usr/local", "-type", "f"]
        return sorted(box.run(find, user="root").stdout.split())

    with server.create() as box:
        assert shown(box) == ["/usr/local/etc/public"]
        assert box.files.stat("/usr/local/etc").mode == 0o755
        with pytest.raises(errors.NotFound):
            box.store.files(box.snapshot()).read("/usr/local/etc/key")

        (usr / "local/new").mkdir()
        (usr / "local/new/later").touch(0o600)
        (usr / "local/etc/public").chmod(0o640)
        (usr / "local/etc/key").chmod(0o644)
        wait_until(lambda: shown(box) == ["/usr/local/etc/key"])
        (usr / "local/closed").chmod(0o755)
        wait_until(lambda: shown(box) == ["/usr/local/closed/inner", "/usr/local/etc/key"])

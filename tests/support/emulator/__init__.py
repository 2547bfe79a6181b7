"""An ordinary machine in QEMU: Debian's own kernel, systemd, cgroup v2, and no network device.

It is emulated in software, so it needs no KVM. scripts/emulator-image says what is on it.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import sandbank
from support.paths import CHECKOUT, TARGET
from support.server import PROGRAM

TOOLS = TARGET / "tools/emulator"
# Emulation is about twenty times slower than the machine itself.
PATIENCE = 1800
FIRST_COMMAND = re.search(r"pip install \. && (.*)", (CHECKOUT / "README.md").read_text())[1]
CHECK = "python3 /payload/tests/support/emulator/checks.py"

# What `pip install .` leaves, since the machine has no Rust to build with.
INSTALL = """
install /payload/sandbank /usr/local/bin
site=$(python3 -c 'import site; print(site.getsitepackages()[0])')
mkdir -p "$site" && cp -r /payload/package "$site/sandbank"
python3 -m compileall -ql "$site/sandbank"
cp /payload/deploy/sandbank.service /etc/systemd/system
"""

PREPARE = """
git init -q /srv/checkout && cp -r /payload/README.md /payload/examples /srv/checkout
git -C /srv/checkout add . && git -C /srv/checkout -c user.name=a -c user.email=a@b commit -qm a
for user in root ann ben; do runuser -l $user -c 'cp -r /srv/checkout .'; done
ln -f /usr/bin/gunzip /usr/bin/uncompress
"""


class Machine:
    """Has one disk for all of its system, and an empty one at /dev/vdc.

    Each of `extras` is a folder that it shows under /payload.
    """

    def __init__(self, folder, kernel, extras=()):
        subprocess.run([CHECKOUT / "scripts/emulator-image", kernel], check=True)
        self.folder, self.image, self.qemu = folder, TOOLS / kernel, None
        payload, ignore = folder / "payload", shutil.ignore_patterns("__pycache__")
        for source in [CHECKOUT / "deploy", CHECKOUT / "examples", CHECKOUT / "tests", *extras]:
            shutil.copytree(source, payload / source.name, ignore=ignore)
        shutil.copytree(Path(sandbank.__file__).parent, payload / "package", ignore=ignore)
        for file in [PROGRAM, CHECKOUT / "README.md", CHECKOUT / "pyproject.toml"]:
            shutil.copy(file, payload)
        for command in [
            ["chmod", "-R", "a+rX", payload],
            ["mkfs.ext4", "-q", "-d", payload, folder / "payload.img", "2G"],
            ["cp", "--sparse=always", self.image / "disk", folder / "system.img"],
            ["truncate", "--size=4G", folder / "spare.img"],
        ]:
            subprocess.run(command, check=True)
        shutil.rmtree(payload)

    def boot(self):
        qemu = TOOLS / "qemu"
        libraries = qemu / "usr/lib/x86_64-linux-gnu"
        self.port, theirs = socket.socketpair()
        options = (
            "-accel tcg -cpu qemu64 -smp 2 -m 3G -nodefaults -nic none -display none -no-reboot "
            f"-serial file:console.log -chardev socket,id=agent,fd={theirs.fileno()} "
            "-device virtio-serial -device virtserialport,chardev=agent,name=agent"
        ).split()
        for disk in ["system", "payload", "spare"]:
            options += ["-drive", f"file={disk}.img,format=raw,if=virtio"]
        options += ["-L", qemu / "usr/share/qemu", "-L", qemu / "usr/share/seabios"]
        options += ["-kernel", self.image / "kernel", "-initrd", self.image / "initrd"]
        options += ["-append", "root=/dev/vda console=ttyS0 quiet panic=-1 mitigations=off"]
        path = f"{libraries}:{qemu}/lib/x86_64-linux-gnu"
        with theirs:
            self.qemu = subprocess.Popen(
                [qemu / "usr/bin/qemu-system-x86_64", *options],
                cwd=self.folder,
                env=os.environ | {"LD_LIBRARY_PATH": path, "QEMU_MODULE_DIR": f"{libraries}/qemu"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.port.settimeout(PATIENCE)
        self.replies = self.port.makefile()
        assert self.replies.readline(), (self.folder / "console.log").read_text(errors="replace")

    def attempt(self, script):
        """Runs a script as root, outside any login session. Returns its status and its output."""
        self.port.sendall(json.dumps(script).encode() + b"\n")
        return json.loads(self.replies.readline())

    def run(self, script):
        status, output = self.attempt(script)
        assert status == 0, f"{script}\n{output}"
        return output

    def over_ssh(self, user, script):
        return self.run(f"ssh {user}@localhost {shlex.quote(f'set -e; cd checkout; {script}')}")

    def wait_until(self, condition):
        self.run(f"timeout 300 bash -c {shlex.quote(f'until {condition}; do sleep 1; done')}")

    def cut_power(self):
        if self.qemu:
            self.qemu.kill()
            self.qemu.wait()
            self.replies.close()
            self.port.close()

    def main_job(self, user, prefix, checks):
        """Runs the README's first command and example, and more of checks.py."""
        output = self.over_ssh(user, f"{prefix} {FIRST_COMMAND}")
        assert "caches   /workspace/examples/__pycache__/" in output
        self.over_ssh(user, f"{prefix} {CHECK} readme_example {checks}")


@contextlib.contextmanager
def booted(folder, kernel, extras=()):
    machine = Machine(folder, kernel, extras)
    try:
        machine.boot()
        machine.run(PREPARE)
        yield machine
    finally:
        machine.cut_power()
        for image in folder.glob("*.img"):
            image.unlink()

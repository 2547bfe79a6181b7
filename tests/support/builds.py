"""Builds, each of a folder that the test fills."""

import io
import secrets
import textwrap

from sandbank import Images
from support.data import member, sh, tar_of
from support.images import Image, busybox_layer, saved_by_new_docker

BASE = "busybox:1"
ACCOUNTS = tar_of(
    member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:77:78::/home/app:/bin/sh\n"),
    member("etc/group", b"apps:x:78:\nstaff:x:50:\n"),
)


def load_base(server):
    image = Image(busybox_layer(), ACCOUNTS, Env=["PATH=/bin", "FROM_BASE=yes"], Cmd=["sh"])
    Images(**server.access).import_archive(io.BytesIO(saved_by_new_docker(BASE, image)))
    return server


class Project:
    """`log` is that of the last build, and `name` what it built."""

    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.images, self.name = Images(**server.access), f"app-{secrets.token_hex(4)}"
        folder.mkdir(exist_ok=True)

    def write(self, files):
        for path, content in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            data = content.encode() if isinstance(content, str) else content
            (self.folder / path).write_bytes(data)

    def build(self, dockerfile=None, /, **options):
        if dockerfile is not None:
            self.write({"Dockerfile": textwrap.dedent(dockerfile).lstrip("\n")})
        self.log = ""
        return self.images.build(self.folder, self.name, on_output=self._note, **options)

    def _note(self, text):
        self.log += text

    def sh(self, script, **options):
        """Runs in a new sandbox of the image."""
        with self.server.create(self.name) as box:
            return sh(box, script, **options).strip()

    def files(self, top):
        return self.sh(f"cd {top} && find . ! -type d | cut -c3- | sort").split("\n")

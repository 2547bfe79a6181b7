"""OCI images, assembled from files on this machine."""

import functools
import gzip
import hashlib
import json
import platform
import subprocess
import tarfile
from pathlib import Path

from support.data import member, tar_of

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MUSL = f"lib/ld-musl-{platform.machine()}.so.1"
OCI = "application/vnd.oci.image"
DOCKER = "application/vnd.docker"


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def folder(name, **fields):
    return member(name, **{"type": tarfile.DIRTYPE, "mode": 0o755, **fields})


def symlink(name, target):
    return member(name, type=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return member(name, type=tarfile.LNKTYPE, linkname=str(target))


@functools.cache
def busybox_layer():
    """A shell, its tools, and musl for the only C library."""
    program = Path("/bin/busybox")
    tools = subprocess.check_output([program, "--list"], text=True).split()
    return tar_of(
        symlink("bin", "usr/bin"),
        member("usr/bin/busybox", program.read_bytes(), mode=0o755),
        *(symlink(f"usr/bin/{tool}", "busybox") for tool in tools if tool != "busybox"),
        member(MUSL, Path("/", MUSL).read_bytes(), mode=0o755),
    )


@functools.cache
def compress(tar, how):
    if how == "zstd":
        return subprocess.check_output(["zstd", "-c"], input=tar)
    return gzip.compress(tar, 1, mtime=0) if how == "gzip" else tar


class Document:
    """A manifest or an index. `blobs` and `children` are what it refers to."""

    def describe(self, **fields):
        return descriptor(self.media_type, self.content) | fields

    @property
    def digest(self):
        return digest_of(self.content)

    def files(self):
        """The files that an OCI layout needs for it."""
        found = {blob_path(blob): blob for blob in [*self.blobs, self.content]}
        for child in self.children:
            found |= child.files()
        return found


def descriptor(media_type, content):
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}


def blob_path(content):
    return f"blobs/{digest_of(content).replace(':', '/')}"


class Image(Document):
    """`tars` are the layers. `settings` go into the config's `config`, such as `Env`."""

    def __init__(
        self, *tars, how="gzip", docker=False, architecture=ARCHITECTURE, diff_ids=None, **settings
    ):
        self.tars, self.children = tars, []
        self.platform = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest_of(tar) for tar in tars]}
        self.config = json.dumps(self.platform | {"config": settings, "rootfs": rootfs}).encode()
        self.id = digest_of(self.config)
        self.layers = [compress(tar, how) for tar in tars]
        self.blobs = [self.config, *self.layers]
        self.media_type, config_type = f"{OCI}.manifest.v1+json", f"{OCI}.config.v1+json"
        layer_type = f"{OCI}.layer.v1.tar" + (f"+{how}" if how else "")
        if docker:
            self.media_type = f"{DOCKER}.distribution.manifest.v2+json"
            config_type = f"{DOCKER}.container.image.v1+json"
            layer_type = f"{DOCKER}.image.rootfs.diff.tar.gzip"
        manifest = {
            "schemaVersion": 2,
            "mediaType": self.media_type,
            "config": descriptor(config_type, self.config),
            "layers": [descriptor(layer_type, layer) for layer in self.layers],
        }
        self.content = json.dumps(manifest).encode()


class Index(Document):
    def __init__(self, *images):
        self.blobs, self.children, self.media_type = [], images, f"{OCI}.index.v1+json"
        entries = [image.describe(platform=image.platform) for image in images]
        index = {"schemaVersion": 2, "mediaType": self.media_type, "manifests": entries}
        self.content = json.dumps(index).encode()


def saying(text, **options):
    """An image with no program at all, only the file /said."""
    return Image(tar_of(member("said", text.encode())), **options)


def layout(images):
    """The files of an OCI layout, from a map of names to images or indexes."""
    files, entries = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}, []
    for name, image in images.items():
        files |= image.files()
        entries.append(image.describe(annotations={"org.opencontainers.image.ref.name": name}))
    return files | {"index.json": json.dumps({"schemaVersion": 2, "manifests": entries}).encode()}


def archive_of(files):
    return tar_of(*(member(path, content) for path, content in files.items()))


def saved_by_new_docker(name, image):
    layers = [blob_path(layer) for layer in image.layers]
    listed = [{"Config": blob_path(image.config), "RepoTags": [name], "Layers": layers}]
    return archive_of(layout({"latest": image}) | {"manifest.json": json.dumps(listed).encode()})


def saved_by_old_docker(name, image):
    """A layer that comes again is a link to the first."""
    config = f"{image.id.removeprefix('sha256:')}.json"
    layers = [f"{number:064x}/layer.tar" for number in range(len(image.tars))]
    listed = [{"Config": config, "RepoTags": [name], "Layers": layers}]
    members = [member("manifest.json", json.dumps(listed).encode()), member(config, image.config)]
    for path, tar in zip(layers, image.tars, strict=True):
        first = layers[image.tars.index(tar)]
        members.insert(0, member(path, tar) if path == first else symlink(path, f"../{first}"))
    return tar_of(*members)


def leftovers(server):
    return list(server.data_dir.glob("images/unfinished-*"))

"""Small filesystems of a test's own, on loop devices."""

import contextlib
import subprocess
import tempfile
from pathlib import Path


def format_image(image, megabytes, *options):
    with open(image, "wb") as file:
        file.truncate(megabytes << 20)
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", *options, image], check=True)
    return image


@contextlib.contextmanager
def mounted(image):
    with tempfile.TemporaryDirectory(prefix="sandbank-disk-") as folder:
        subprocess.run(["mount", "-o", "loop", image, folder], check=True)
        try:
            yield Path(folder)
        finally:
            # Lazily, since a server that was killed may still be ending.
            subprocess.run(["umount", "--lazy", folder], check=True)

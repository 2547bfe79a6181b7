"""Folders on the client's machine."""

import os
import stat
import subprocess


def shell(folder, script, **options):
    command = ["sh", "-ec", script]
    return subprocess.check_output(command, cwd=folder, umask=0o022, **options).decode()


def tree(top):
    """Each path's mode, and its bytes or its target."""
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (top / folder / name for name in folders + files):
            mode = path.lstat().st_mode
            read = {stat.S_IFLNK: path.readlink, stat.S_IFREG: path.read_bytes}
            found[str(path.relative_to(top))] = mode, read.get(stat.S_IFMT(mode), bytes)()
    return found

"""Runs the program as an ordinary user, whose account exists only in a mount namespace."""

import os
from pathlib import Path

UID = 54321
FIRST_SUBORDINATE_ID = 700_000
ORDINARY_USERS = ["subordinate", "single"]

# The program may be below a folder that only root can enter, so it is mounted in the user's home.
ENTER = f"""
home=$1 program=$2; shift 2
for file in passwd subuid subgid; do mount --bind "$home/$file" /etc/$file; done
mount --bind "$program" "$home/sandbank"
eval "${{AS_ROOT_FIRST-}}"
export HOME=$home
exec setpriv --reuid {UID} --regid {UID} --clear-groups "$home/sandbank" "$@"
"""


def command_as(user, home, program):
    """The start of a command line. `user` is "root", or says which ids the ordinary user has.

    The variable AS_ROOT_FIRST can hold a script that sets the namespace up further.
    """
    if user == "root":
        return [program]
    ranges = f"ann:{FIRST_SUBORDINATE_ID}:65536\n" if user == "subordinate" else ""
    account = f"ann:x:{UID}:{UID}::{home}:/bin/sh\n"
    for name, text in [("passwd", account), ("subuid", ranges), ("subgid", ranges)]:
        Path(home, name).write_text(text)
    if not Path(home, "sandbank").exists():
        Path(home, "sandbank").touch()
    os.chown(home, UID, UID)
    return ["unshare", "--mount", "sh", "-ec", ENTER, "sh", home, program]

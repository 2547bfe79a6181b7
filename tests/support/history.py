"""Describes a sandbox's files without Sandbank's help, for comparing states."""

import json
import struct

from sandbank import errors
from support.data import sh

# Where the tests change things: the workspace, a home, and folders that come from the image.
TOPS = ["/workspace", "/home", "/opt", "/srv", "/usr/local/bin", "/usr/share/misc", "/usr/bin/yes"]

DESCRIBE = """
import hashlib, json, os, stat, sys
found, inodes = {}, {}
def visit(path):
    status = os.lstat(path)
    kind = stat.filemode(status.st_mode)[0]
    entry = found[path] = dict(
        kind=kind,
        mode=oct(stat.S_IMODE(status.st_mode)),
        owner=[status.st_uid, status.st_gid],
        modified=status.st_mtime_ns,
        xattrs={
            name: os.getxattr(path, name, follow_symlinks=False).hex()
            for name in os.listxattr(path, follow_symlinks=False)
        },
    )
    if kind == "d":
        for name in sorted(os.listdir(path)):
            visit(os.path.join(path, name))
        return
    entry["names"] = inodes.setdefault((status.st_dev, status.st_ino), [])
    entry["names"].append(path)
    entry["link_count"] = status.st_nlink
    if kind == "l":
        entry["content"] = os.readlink(path)
    elif kind == "-":
        with open(path, "rb") as file:
            entry["content"] = hashlib.sha256(file.read()).hexdigest()
for top in filter(os.path.lexists, sys.argv[1:]):
    visit(top)
json.dump(found, sys.stdout)
"""


def state(box, *tops):
    """Maps each path to its kind, mode, owner, time, xattrs, content and hard links."""
    command = ["python3", "-BISc", DESCRIBE, *(tops or TOPS)]
    try:
        result = box.run(command, user="root", cwd="/")
    except errors.Unsupported:
        # With a single id, `user` owns everything.
        result = box.run(command, cwd="/")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def compared(old, new):
    """What a diff between two states should say."""

    def essence(entry):
        ignored = {"names", "link_count"} | ({"modified"} if entry["kind"] == "d" else set())
        return {key: value for key, value in entry.items() if key not in ignored}

    modified = (
        path for path in old.keys() & new.keys() if essence(old[path]) != essence(new[path])
    )
    return (
        dict.fromkeys(old.keys() - new.keys(), "removed")
        | dict.fromkeys(new.keys() - old.keys(), "added")
        | dict.fromkeys(modified, "modified")
    )


def kinds(changes):
    """Maps each changed path to what happened to it."""
    found = {change.path: change.kind for change in changes}
    assert len(found) == len(changes)
    return found


def as_root(box, script):
    return sh(box, script, user="root")


def acl(user, group):
    """An ACL for `setfattr` that gives rights to one more user and one more group."""
    nobody = 0xFFFFFFFF
    entries = [(1, 7, nobody), (2, 6, user), (4, 5, nobody), (8, 4, group), (16, 7, nobody)]
    entries.append((32, 4, nobody))
    return "0x02000000" + b"".join(struct.pack("<HHI", *entry) for entry in entries).hex()


# One of everything that a snapshot must keep. Only root's server lets /usr change.
FURNISHINGS = rf"""
mkdir -p empty deep/er/est shared ~user/.local/bin
echo text >plain; : >nothing; head -c 3000000 /dev/urandom >deep/er/large
printf odd >"$(printf 'new\nline \377')"; echo dash >./-rf; echo not a whiteout >.wh.plain
echo secret >closed; chmod 000 closed
echo program >setuid; chown 1234:5678 setuid; chmod 6755 setuid
chmod 3770 shared; chown user:42 shared
echo linked >first; ln first deep/second; ln first /opt/third
ln -s plain relative; ln -s /etc/passwd absolute; ln -s nowhere dangling; chown -h 7:8 dangling
mkfifo -m 620 pipe
truncate -s 8M sparse; echo middle | dd of=sparse bs=1M seek=4 conv=notrunc status=none
setfattr -n user.note -v hello plain; setfattr -n user.binary -v 0x00ff00 deep
setfattr -n system.posix_acl_access -v {acl(1000, 42)} nothing
setfattr -n system.posix_acl_default -v {acl(1234, 42)} shared
echo capable >capable
setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 capable
printf '#!/bin/sh\necho home tool\n' >~user/.local/bin/mine; chmod 755 ~user/.local/bin/mine
chown -R user:user ~user/.local
rmdir /srv
if [ -w /usr ]; then
    printf '#!/bin/sh\necho system tool\n' >/usr/local/bin/tool; chmod 755 /usr/local/bin/tool
    rm /usr/bin/yes; mv /usr/share/misc /opt/misc; echo added >/opt/misc/added
fi
touch -d '2001-02-03 04:05:06.123456789' plain pipe deep/er empty
touch -d '1969-07-20 20:17:40.5' nothing
touch -h -d '2011-12-13 14:15:16.987654321' relative
"""

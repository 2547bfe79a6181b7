"""Random changes to a sandbox's files, by commands and by file calls."""

from sandbank import errors
from support.history import acl

# The last has content in the image, and no link that leads out of it.
FOLDERS = ["/workspace", "/workspace", "/workspace", "/opt", "/usr/share/common-licenses"]
TOPS = sorted(set(FOLDERS))
# Nothing writes to a FIFO, which would wait for a reader.
SCRIPTS = [
    "mkdir -p {b}",
    "mkdir {b} && echo {n} >{b}/x && mkdir {b}/y && ln {b}/x {b}/y/z",
    "[ ! -p {a} ] && echo {n} >>{a}",
    "[ ! -p {a} ] && seq {n} >{a}",
    '[ -f {a} ] && t=$(stat -Lc %y {a}) && printf %.1s {n} 1<>{a} && touch -d "$t" {a}',
    "[ -f {a} ] && truncate -s {n}0 {a}",
    "rm -r {a}",
    "mv -T {a} {b}",
    "mv -T {a} {b}",
    "ln -T {a} {b}",
    "ln -fT {a} {b}",
    "cp -aT {a} {b}.copy",
    "ln -sT x {a}",
    "mkfifo {a}",
    "chmod {mode:o} {a}",
    "chown -h {n}:{mode} {a}",
    "touch -h -d @{n}.5 {a}",
    "setfattr -n user.k -v v{n} {a}",
    "setfattr -n system.posix_acl_access -v {acl} {a}",
]


def change(box, rng, known):
    """Tries one change. It may well make no sense, and fail."""

    def new_path():
        folders = [path for path, entry in known.items() if entry["kind"] == "d"]
        return f"{rng.choice(rng.choice([FOLDERS, folders]))}/{rng.choice('xyz')}"

    old = sorted(known.keys() - set(FOLDERS))
    a, b = rng.choice(old) if old and rng.random() < 0.6 else new_path(), new_path()
    number, mode, files = rng.randrange(1, 60000), rng.randrange(0o10000), box.files
    if rng.random() < 0.7:
        script = rng.choice(SCRIPTS).format(a=a, b=b, n=number, mode=mode, acl=acl(number, mode))
        box.run(script, user="root", timeout=20)
        return
    calls = [
        lambda: files.write(a, rng.randbytes(number), user="root"),
        lambda: files.write(a, str(number), overwrite="replace", user="root"),
        lambda: files.write(a, str(number), append=True, user="root"),
        lambda: files.make_dir(a, user="root"),
        lambda: files.rename(a, b, user="root"),
        lambda: files.remove(a, recursive=True, user="root"),
        lambda: files.chmod(a, mode, user="root"),
        lambda: files.symlink(b, "y", user="root"),
    ]
    try:
        rng.choice(calls)()
    except errors.SandbankError as error:
        if not isinstance(error, (OSError, ValueError)):
            raise

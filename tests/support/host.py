"""What a server has on the host: processes, cgroups, mounts and loop devices."""

import contextlib
import json
import os
import re
from pathlib import Path

from support.waiting import wait_until


def descendants(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in listing.read_text().split():
                found += [int(child), *descendants(child)]
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def cgroups(server):
    """The server's top cgroup in each hierarchy."""
    return [Path(folder) for folder in json.loads((server.data_dir / "cgroups.json").read_text())]


def loop_devices(server):
    backing = []
    for file in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            backing.append(file.read_text())
    return [path for path in backing if str(server.data_dir) in path]


def assert_nothing_is_left(server, processes):
    wait_until(lambda: not any(map(is_alive, processes)), "the processes to end")
    wait_until(lambda: not any(folder.exists() for folder in cgroups(server)), "the cgroups to go")
    wait_until(lambda: not loop_devices(server), "the loop devices to go")
    assert str(server.data_dir) not in Path("/proc/self/mountinfo").read_text()


def is_served(data_dir):
    """Whether any process was started as a server of this folder and still runs."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as words:
                if os.fsencode(data_dir) in words.read().split(b"\0"):
                    return True
        except OSError:
            continue
    return False


def guests(server):
    """The first process of each of its sandboxes."""
    found = []
    for pid in descendants(server.pid):
        with contextlib.suppress(OSError):
            if re.search(r"^NSpid:.*\d\s+1$", Path(f"/proc/{pid}/status").read_text(), re.M):
                found.append(pid)
    return found


def status_of(pid, field):
    """A number from the process's status; sizes are in KiB."""
    return int(re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)[1])

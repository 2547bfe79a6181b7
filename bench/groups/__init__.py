"""The benchmarks. To add a group, write a module with a `GROUP` and name it here."""

from bench.groups import (
    agents,
    buckets,
    folders,
    heartbeat,
    history,
    large_file,
    network,
    small_files,
    start,
    work,
)

GROUPS = {
    "start": start.GROUP,
    "small": small_files.GROUP,
    "large": large_file.GROUP,
    "folders": folders.GROUP,
    "heartbeat": heartbeat.GROUP,
    "work": work.GROUP,
    "network": network.GROUP,
    "history": history.GROUP,
    "buckets": buckets.GROUP,
    "agents": agents.GROUP,
}

"""The benchmarks. To add a group, write a module with a `GROUP` and name it here."""

from bench.groups import (
    agents,
    bucket_large,
    buckets,
    changes,
    e2b_sdk,
    folders,
    heartbeat,
    history,
    idle,
    large_file,
    neighbour,
    network,
    small_files,
    start,
    work,
)

GROUPS = {
    "start": start.GROUP,
    "idle": idle.GROUP,
    "small": small_files.GROUP,
    "large": large_file.GROUP,
    "folders": folders.GROUP,
    "heartbeat": heartbeat.GROUP,
    "neighbour": neighbour.GROUP,
    "work": work.GROUP,
    "network": network.GROUP,
    "history": history.GROUP,
    "bucket-large": bucket_large.GROUP,
    "changes": changes.GROUP,
    "buckets": buckets.GROUP,
    "agents": agents.GROUP,
    "e2b": e2b_sdk.GROUP,
}

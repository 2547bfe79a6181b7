"""One large object each way, against the plainest client there is."""

from collections.abc import Iterator

from bench.context import Bench, Group
from bench.groups import buckets
from bench.measure import Row, versus
from bench.minio import minio


def measure(bench: Bench) -> Iterator[Row]:
    inputs = bench.new_folder()
    with minio(bench.new_folder()) as store:
        read, write = buckets.prepare_large(bench, store, inputs)
        if not bench.peers_only:
            buckets.send_inputs(inputs, bench.box)
        for work, rounds, limit in (read, 5, 1.3), (write, 3, buckets.MAX_RATIO_TO_CURL):
            ours, curl = [], []
            for _ in range(1 if bench.quick else rounds):
                curl.append(buckets.time_curl(work, store, store))
                if not bench.peers_only:
                    ours.append(buckets.time_sandbank(bench.box, work, store, store))
            yield versus(f"{work.name} on a bucket", ours, curl, peer_name="curl", max_ratio=limit)


GROUP = Group("read and write 1 GiB on a bucket, against curl", ("curl", "minio"), measure)

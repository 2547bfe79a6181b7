"""Secrets in a cluster, whose nodes run inside `support.internet`."""

import contextlib
import functools
import os

from bench.kubernetes import kubernetes
from e2b import Sandbox, Secret

from support import wait_until
from support.cluster import Cluster, through
from support.e2b import E2b
from support.keyed import LinkBetween, holders
from support.paths import TARGET


def test_secrets_move_with_their_sandbox(site, minio, start_server, tmp_path, monkeypatch):
    outward = functools.partial(LinkBetween, site.internet.host.holder.pid, os.getpid())
    monkeypatch.setattr("support.cluster.Link", outward)
    start = functools.partial(site.start_sandbank, start_server)
    with (
        kubernetes(TARGET / "tools/kube/bin", tmp_path) as api,
        contextlib.closing(Cluster(api, minio, start)) as cluster,
    ):
        a = cluster.start("a")
        box = a.create(secrets=site.secrets)
        with E2b(a).in_this_process():
            Secret.create("shared", site.key)
            headers = {"Authorization": f"Bearer {Secret.fill('shared')}"}
            sbx = Sandbox.create(
                network={"rules": {"site.test": [{"transform": {"headers": headers}}]}}
            )
        b, ruled = cluster.start("b"), type(box).connect(sbx.sandbox_id, **a.access)
        assert site.receives(box) == site.receives(ruled) == site.key
        with E2b(b).in_this_process():
            Secret.update("shared", "second-value")
        wait_until(lambda: site.receives(ruled) == "second-value")

        assert a.stop() == 0
        assert site.receives(through(b, box)) == site.key
        assert site.receives(through(b, ruled)) == "second-value"
        assert holders(b.data_dir, site.key) == holders(minio.process.args[-1], site.key) == []

"""A tour of the control plane for any release of E2B's Python SDK. It prints a sandbox's host."""

import secrets

from e2b import Sandbox, SandboxQuery, SandboxState, Template

mark = {"a b": f"é&={secrets.token_hex(8)}"}
network = {"allow_public_traffic": False, "deny_out": ["203.0.113.0/24"]}
lifecycle = {"on_timeout": "pause", "auto_resume": True}
with Sandbox.create(metadata=mark, envs={"A": "b"}, network=network, lifecycle=lifecycle) as sbx:
    info = sbx.get_info()
    assert (info.metadata, info.network, info.lifecycle["auto_resume"]) == (mark, network, True)
    assert sbx.traffic_access_token
    sbx.set_timeout(1000)
    assert sbx.get_info().end_at > info.end_at
    sbx.update_network({"allow_internet_access": False})
    assert sbx.get_metrics()[-1].mem_total > 0
    assert [sbx.pause(), sbx.pause()] == [True, False]
    [listed] = Sandbox.list(SandboxQuery(metadata=mark, state=[SandboxState.PAUSED])).next_items()
    assert Sandbox.connect(listed.sandbox_id).get_info().state == SandboxState.RUNNING
    [fork] = sbx.fork()
    assert fork.kill()
    snapshot = sbx.create_snapshot(name=sbx.sandbox_id)
    assert sbx.list_snapshots().next_items() == [snapshot] and Template.exists(sbx.sandbox_id)
    assert Sandbox.create(snapshot.snapshot_id).kill()
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]
assert not sbx.kill()
print(sbx.get_host(80))

"""Code in a warm kernel."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.context import Bench, Group, expect
from bench.measure import Row, Side
from bench.processes import run


def kernel_for_sandboxes(bench: Bench) -> Path:
    """The same release as the peer's, for the Python that a sandbox sees."""
    folder, version = bench.new_folder(), import_module("ipykernel").__version__
    pip = [sys.executable, "-m", "pip", "--python", "/usr/bin/python3", "install", "--quiet"]
    run(*pip, "--root-user-action=ignore", "--target", str(folder), f"ipykernel=={version}")
    return folder


def measure(bench: Bench) -> Iterator[Row]:
    manager, client = import_module("jupyter_client.manager").start_new_kernel(
        kernel_name="python3",
        # Sandbank's kernels keep no history either.
        extra_arguments=["--HistoryManager.enabled=False"],
        stderr=subprocess.DEVNULL,
    )
    bench.cleanup.callback(manager.shutdown_kernel, now=True)
    bench.cleanup.callback(client.stop_channels)

    def peer() -> None:
        messages: list[Any] = []
        client.execute_interactive("1", output_hook=messages.append, allow_stdin=False)
        results = [one["content"]["data"] for one in messages if "data" in one["content"]]
        expect("the peer's result", results, [{"text/plain": "1"}])

    def ours() -> None:
        expect("the result", bench.box.run_code("1").text, "1")

    if not bench.peers_only:
        bench.box.files.upload(kernel_for_sandboxes(bench), "kernel")
        bench.box.update(env={"PYTHONPATH": "/workspace/kernel"})
    name, sides = 'a warm run_code("1")', (Side(ours), Side(peer))
    yield bench.compare(name, *sides, peer_name="jupyter_client", rounds=300, max_ratio=1.5)


GROUP = Group("run code in a warm kernel, against jupyter_client", (), measure, ("ipykernel",))

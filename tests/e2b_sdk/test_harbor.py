"""Harbor runs a task through its own E2B backend."""

import json
import re
import select
import socket
import subprocess
from pathlib import Path

import pytest

from support.data import member, tar_of
from support.images import Image, busybox_layer
from support.paths import TARGET

TASK = {
    "instruction.md": "Write the sum of the numbers in `numbers.txt` to the file `$ANSWER`.\n",
    "task.toml": "[environment]\ncpus = 1\nmemory_mb = 256\n",
    "environment/numbers.txt": "12\n30\n",
    "environment/Dockerfile": """FROM {base}
ENV ANSWER=/app/sum.txt
WORKDIR /app
COPY numbers.txt .
RUN echo 100 >>numbers.txt
""",
    "solution/solve.sh": """#!/bin/bash
awk '{ sum += $1 } END { print sum }' numbers.txt >"$ANSWER"
""",
    "tests/test.sh": """#!/bin/bash
[[ $(cat /app/sum.txt /sys/fs/cgroup/memory.max) == 142$'\\n'268435456 ]]
echo $(($? == 0)) >/logs/verifier/reward.txt
""",
}


def layer_of(*programs):
    """This machine's programs, with their libraries."""
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    paths = map(Path, sorted({*programs, *libraries}))
    return tar_of(*(member(str(path)[1:], path.read_bytes(), mode=0o755) for path in paths))


@pytest.mark.needs_tools
@pytest.mark.timeout(300)
def test_the_oracle_solves_a_task_that_is_built_from_its_dockerfile(e2b, registry, tmp_path):
    tools = layer_of("/usr/bin/bash", "/usr/bin/install", "/usr/bin/tar")
    base = registry.push("harbor/base:1", Image(busybox_layer(), tools))
    for path, text in TASK.items():
        (tmp_path / "task" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "task" / path).write_text(text.replace("{base}", base))

    # Whatever Harbor might send elsewhere stops here.
    with socket.create_server(("127.0.0.1", 0)) as trap:
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        env = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1,localhost"}
        env |= {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        env |= {"HOME": tmp_path, "PATH": "/usr/bin:/bin", **e2b.variables}
        command = [TARGET / "tools/harbor/bin/harbor", "run", "--path", "task", "--env", "e2b"]
        command += ["--agent", "oracle", "--n-attempts", "2", "--n-concurrent", "1"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert select.select([trap], [], [], 0)[0] == []
    assert done.returncode == 0, done.stdout + done.stderr

    trials = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/task*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None, None]
    assert [trial["verifier_result"]["rewards"] for trial in trials] == [{"reward": 1}] * 2
    names = [one["templateID"] for one in e2b.api("GET", "/v2/templates").json()]
    [template] = [name for name in names if name.startswith("harbor-")]
    assert len(e2b.api("GET", f"/templates/{template}/builds").json()) == 1

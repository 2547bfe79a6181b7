"""`runCode` of the TypeScript SDK. The tests themselves are in typescript/test/code.ts."""

import subprocess


def test_run_code(node_project, server):
    subprocess.run(["node", node_project / "test/code.js"], env=server.env, check=True)

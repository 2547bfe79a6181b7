import subprocess
import sys
from pathlib import Path

import pytest

from sandbank import Sandbox

EXAMPLES = Path(__file__).parent.parent / "examples"
EXPECTED = {
    "hello.py": "hello from user in /workspace",
    "run_a_project.py": "fetched area.",
    "safe_edits.py": "8 tasks, none lost",
    "stream_and_watch.py": "created /workspace/out/3.txt",
    "undo.py": "after the undo: 3 rows",
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_example(server, tmp_path, name):
    before = Sandbox.list(**server.access)
    command = [sys.executable, EXAMPLES / name]
    assert EXPECTED[name] in subprocess.check_output(
        command, cwd=tmp_path, env=server.env, text=True
    )
    assert Sandbox.list(**server.access) == before

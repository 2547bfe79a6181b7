"""`langchain-e2b`, unchanged, under the tests that LangChain holds every sandbox to."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import TARGET

SUITE = Path(__file__).with_name("suites") / "langchain_sandbox.py"
# None of this project's settings and fixtures apply, and of the plugins only the one for async.
OPTIONS = "-q --tb=short -c /dev/null --noconftest -p no:cacheprovider -p asyncio"


@pytest.mark.timeout(400)
def test_the_standard_tests_of_a_sandbox(e2b):
    env = {
        "PYTHONPATH": TARGET / "tools/langchain",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "LANGSMITH_TRACING": "false",
        "LANGSMITH_TRACING_V2": "false",
        "LANGSMITH_ENDPOINT": e2b.server.url,
    }
    command = [sys.executable, "-m", "pytest", *OPTIONS.split(), "--asyncio-mode=auto", SUITE]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("86 passed")

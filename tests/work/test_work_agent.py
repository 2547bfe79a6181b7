"""A real coding agent in `sandbank work`. Only its model is a stand-in."""

import contextlib
import json
import sys

import pytest

from support.internet import Internet
from support.paths import TARGET

KEY = "sk-real-4b1d9e07c3"
TEST = "from calc import add\n\nassert add(2, 3) == 5\nprint('all passed')\n"
EDIT = """apply_patch <<'EOF'
*** Begin Patch
*** Update File: src/calc.py
@@
 def add(a, b):
-    return a - b
+    return a + b
*** Add File: notes.md
+It subtracted.
*** End Patch
EOF"""
RUN_TESTS = "PYTHONPATH=src python check.py"
COMMANDS = [
    RUN_TESTS,
    EDIT,
    RUN_TESTS,
    "echo key=$OPENAI_API_KEY; curl -sS http://other.test/hello",
]
SETTINGS = [
    'model="scripted"',
    'model_provider="stand_in"',
    'model_providers.stand_in.name="stand-in"',
    'model_providers.stand_in.base_url="https://site.test:9444/v1"',
    'model_providers.stand_in.env_key="OPENAI_API_KEY"',
    "check_for_update_on_startup=false",
    "analytics.enabled=false",
    "feedback.enabled=false",
    'otel.metrics_exporter="none"',
    "features.plugins=false",
]


@pytest.fixture
def internet(tmp_path):
    """It has the model, which leaves what it is sent in the file `seen`."""
    with contextlib.ExitStack() as cleanup:
        internet = Internet(tmp_path, cleanup)
        (tmp_path / "script.json").write_text(json.dumps({"key": KEY, "commands": COMMANDS}))
        internet.serve("scripted_model.py", tmp_path, cleanup)
        yield internet


def test_codex_mends_a_bug_and_the_user_keeps_the_fix(internet, desk):
    source = desk.write("src/project/src/calc.py", "def add(a, b):\n    return a - b\n")
    desk.write("src/project/check.py", TEST)
    desk.sh(f"{sys.executable} -m venv --without-pip .venv")
    desk.put_on_path(desk.project / ".venv/bin", TARGET.resolve() / "tools/codex/node_modules/.bin")
    desk.env["OPENAI_API_KEY"] = KEY
    desk.write(desk.data_dir / "config.toml", f'[network]\nca_file = "{internet.certificate}"\n')
    enter = ["nsenter", "--net", "--mount", f"--target={internet.host.holder.pid}"]
    desk.program = [*enter, "env", f"--chdir={desk.project}", *desk.program]

    done = desk.cli(
        *["work", "--secret", "OPENAI_API_KEY@site.test", "--allow", "site.test", "--"],
        *["codex", "exec", "--dangerously-bypass-approvals-and-sandbox"],
        *[f"--config={setting}" for setting in SETTINGS],
        "Make the tests pass.",
    )
    assert b"The tests pass now." in done.stdout
    seen = [json.loads(line) for line in (internet.folder / "seen").read_text().splitlines()]
    assert {request["key"] for request in seen} == {f"Bearer {KEY}"}
    failed, _, passed, elsewhere = seen[-1]["outputs"]
    assert "AssertionError" in failed and "all passed" in passed
    assert "key=" in elsewhere and KEY not in elsewhere and "curl: (" in elsewhere
    assert internet.asked() == {"site.test"}
    assert "a - b" in source.read_text()

    patch = desk.cli("diff").stdout.decode()
    assert "-    return a - b\n+    return a + b\n" in patch and "notes.md" in patch
    desk.cli("apply", "src/")
    assert desk.sh(RUN_TESTS) == "all passed"
    assert not (desk.project / "notes.md").exists()
    patch = desk.cli("diff").stdout.decode()
    assert "notes.md" in patch and "calc.py" not in patch


def test_a_secret_is_kept_until_it_is_given_again(desk):
    desk.env["TOKEN"] = KEY
    placeholder = desk.inside("echo $TOKEN", "--secret", "TOKEN@a.test")
    assert placeholder and KEY not in placeholder
    assert desk.inside("echo $TOKEN") == placeholder
    desk.work("true", "--secret", "TOKEN@b.test")
    [info] = json.loads(desk.cli("work", "--list", "--json").stdout)
    assert info["secrets"]["TOKEN"]["hosts"] == ["b.test"]

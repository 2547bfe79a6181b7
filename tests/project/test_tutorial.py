"""The tutorial and the guides that are like it, typed into a shell as they stand."""

import re
import subprocess

import pytest

from support.server import PROGRAM, clean_environment
from support.waiting import PATIENCE

END = "--- end of step ---\n"


def steps(page):
    """Each command, with the output that the page shows. `...` stands for the rest of any lines."""
    for lead, kind, block in re.findall(r"([^\n]*)\n\n```(\w+)\n(.*?)```", page, re.S):
        if kind == "python":
            name = re.search(r"Save this as `(.*?)`", lead)[1]
            yield f"cat >{name} <<'EOF'\n{block}EOF", ""
        elif kind == "console":
            for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
                command, _, output = step.partition("\n")
                yield command, output
        else:
            assert kind == "sh"
            yield block, "...\n"


@pytest.mark.parametrize("guide", ["tutorial.md", "undo-and-merge.md"])
def test_the_guide_does_what_it_shows(pytestconfig, tmp_path, guide):
    page = (pytestconfig.rootpath / "docs/guides" / guide).read_text()
    commands, outputs = zip(*steps(page), strict=True)
    assert sum(command.count("sandbank ") for command in commands) > 10
    env = clean_environment(SANDBANK_DATA_DIR=str(tmp_path / "data"))
    env["PATH"] = f"{PROGRAM.parent}:{env['PATH']}"
    try:
        done = subprocess.run(
            ["bash", "-ec", "".join(f"{command}\necho {END}" for command in commands)],
            cwd=tmp_path,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
    finally:
        subprocess.run([PROGRAM, "shutdown"], env=env, capture_output=True, check=False)

    assert done.returncode == 0, done.stdout
    printed = done.stdout.split(END)[:-1]
    for command, shown, real in zip(commands, outputs, printed, strict=True):
        pattern = r"(?:.*\n)*".join(map(re.escape, shown.split("...\n")))
        assert re.fullmatch(pattern, real), f"$ {command}\n{real}"

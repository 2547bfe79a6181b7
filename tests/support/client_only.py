"""What a build with no server must do."""

import subprocess

from support import CHECKOUT


def check_client_only(venv, server, folder):
    def run(*command, **variables):
        env = {"PATH": "", "SANDBANK_DATA_DIR": str(folder / "data"), **variables}
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

    program = venv / "bin/sandbank"
    hello = [venv / "bin/python", "-I", CHECKOUT / "examples/hello.py"]
    assert b"CREATE TABLE" not in program.read_bytes()
    for command in [
        hello,
        [program, "ls"],
        [program, "doctor"],
        [program, "serve", "--listen", "127.0.0.1:0"],
    ]:
        result = run(*command)
        assert result.returncode != 0
        assert "only a client" in result.stderr and "SANDBANK_URL" in result.stderr

    remote = {"SANDBANK_URL": server.url, "SANDBANK_API_KEY": server.key}
    assert run(*hello, **remote).stdout == "hello from user in /workspace\n"
    (folder / "project").mkdir()
    (folder / "project/a").write_text("there and back")
    result = run(program, "run", "--copy", "project", "--copy-back", "--", "cp", "a", "b", **remote)
    assert result.returncode == 0, result.stderr
    assert (folder / "project/b").read_text() == "there and back"

"""The toolchains and caches that `sandbank work` brings in, and all that it leaves out."""

import contextlib
import functools
import http.server
import os
import shutil
import sys
import sysconfig
import threading
import zipfile
from pathlib import Path

import pytest

from support.users import ORDINARY_USERS

for_everyone = pytest.mark.without_root(*ORDINARY_USERS)
TOKEN = "token-7f3a9c"


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{site.server_port}"
        finally:
            site.shutdown()


def state_of(folder):
    files = [path for path in folder.rglob("*") if not path.is_symlink()]
    return {path: (path.stat().st_uid, path.is_file() and path.read_bytes()) for path in files}


@for_everyone
def test_each_kind_of_toolchain_comes_without_its_credentials(desk):
    node, pipx = ".nvm/versions/node/v22.1.0", ".local/share/pipx/venvs/black"
    programs = {
        "cargo": ".rustup/toolchains/stable/bin/cargo",
        "ruby": ".rbenv/versions/3.3/bin/ruby",
        "node": f"{node}/bin/node",
        "agent": f"{node}/lib/node_modules/agent/cli.js",
        "go": "sdk/go/pkg/tool/compile",
        "gopls": "go/bin/gopls",
        "R": "miniforge3/envs/stats/bin/R",
        "black": f"{pipx}/bin/black",
        "lone": "Downloads/lone",
        "mine": ".local/bin/mine",
    }
    for name, path in programs.items():
        desk.script(path, f"echo {name}")
    desk.script(
        ".cargo/bin/rustup", 'exec ~/.rustup/toolchains/"$(cat ~/.rustup/settings.toml)"/bin/cargo'
    )
    desk.write(".rustup/settings.toml", "stable")
    desk.script(".rbenv/shims/ruby", "exec ~/.rbenv/versions/3.3/bin/ruby")
    desk.script("sdk/go/bin/go", "exec ~/sdk/go/pkg/tool/compile")
    desk.write("miniforge3/conda-meta/python.json", "{}")
    desk.write(f"{pipx}/pyvenv.cfg", "home = /usr/bin\n")
    desk.write(
        ".cargo/config.toml",
        f'[build]\njobs = 1\n[registries.own]\ntoken = "{TOKEN}"\n'
        f'index = "https://ann:{TOKEN}@example.com"\n[env]\nKEY = "{TOKEN}"\n',
    )
    credentials = [
        *[".cargo/credentials.toml", ".npmrc", f"{node}/etc/npmrc", ".ssh/id_ed25519", "notes"],
        *["miniforge3/.condarc", "miniforge3/envs/stats/conda-meta/state", f"{pipx}/pip.conf"],
        *[".rbenv/.git/config", ".rbenv/versions/3.3/.env", ".local/bin/keys.txt", "Downloads/tax"],
        *[".local/share/uv/credentials/credentials.toml", ".config/go/env", "go/src/other/main.go"],
    ]
    for path in credentials:
        desk.write(path, TOKEN)
    desk.sh(
        f"""ln -s rustup .cargo/bin/cargo
        ln -s ../lib/node_modules/agent/cli.js {node}/bin/agent
        ln -s ~/{pipx}/bin/black ~/Downloads/lone ~/.ssh/id_ed25519 .local/bin""",
        cwd=desk.home,
    )
    desk.put_on_path(".cargo/bin", ".rbenv/shims", f"{node}/bin", "sdk/go/bin", "go/bin", "")
    desk.put_on_path("miniforge3/envs/stats/bin", ".local/bin", "missing/bin")
    desk.env["API_TOKEN"] = TOKEN
    (desk.home / "go/bin").chmod(0o700)

    out, said = desk.work(f"bash -lec '{'; '.join(programs)}'")
    assert out.split() == list(programs)
    brought, left_out = said.split("left out:")
    for folder in [".rustup", ".rbenv", node, "sdk/go", "miniforge3", pipx, ".local/bin"]:
        assert f"  {desk.home / folder}\n" in brought
    for path in [".cargo/credentials.toml", ".npmrc", "miniforge3/.condarc", ".local/bin/keys.txt"]:
        assert f"  {desk.home / path}\n" in left_out

    assert desk.inside(f"grep -Rls {TOKEN} ~ /proc/self/environ || true") == ""
    assert "jobs = 1" in desk.inside("cat ~/.cargo/config.toml")
    as_root = [] if desk.user == "single" else ["--user", "root"]
    attempts = "; ".join(f"(echo x >> ~/{path}) 2>&1 || true" for path in programs.values())
    refusals = desk.inside(attempts, *as_root).splitlines()
    assert len(refusals) == len(programs)
    assert all("Read-only" in line or "denied" in line for line in refusals)


@for_everyone
def test_caches_are_writable_and_the_hosts_stay_as_they_are(desk):
    desk.script(".local/bin/go", "true")
    desk.script(".local/bin/cargo", "true")
    desk.put_on_path(".local/bin")
    caches = [".cache/pip", ".cache/go-build", "go/pkg/mod", ".cargo/registry", ".npm/_cacache"]
    for cache in caches:
        desk.write(f"{cache}/deep/er/private", "x" * 1000, 0o600)
        desk.write(f"{cache}/deep/old", "x" * 1000)
        desk.write(f"{cache}/lock", "")
    before = [state_of(desk.home / cache) for cache in caches]
    each = f"for cache in {' '.join(caches)}; do cd ~/$cache;"
    desk.work(
        f"{each} cat deep/er/private deep/old; rm deep/old;"
        "echo new | tee lock deep/er/new ../beside; done"
    )
    # An overlay remembers that a name was missing.
    desk.work("test ! -e ~/.cargo/registry/late")
    desk.write(".cargo/registry/late/crate", "fetched")
    assert desk.inside("cd ~/.cargo/registry/late; cat crate; touch new") == "fetched"
    shutil.rmtree(desk.home / ".cargo/registry/late")
    desk.cli("shutdown")
    out = desk.inside(f"{each} test ! -e deep/old; cat lock deep/er/new; done")
    assert out.split() == ["new"] * 2 * len(caches)
    assert [state_of(desk.home / cache) for cache in caches] == before
    desk.work(f"{each} test -e deep/old; test ! -s lock; done", "--name", "other")


@for_everyone
def test_uv_and_npm_install_from_the_hosts_caches(desk):
    desk.write(".local/bin/uv", Path(sysconfig.get_path("scripts"), "uv").read_bytes(), 0o755)
    desk.put_on_path(".local/bin")
    # A Python as uv lays it out. Its library is the system's, to spare the copy.
    system = Path("/usr/bin/python3").resolve()
    managed = desk.home / f".local/share/uv/python/cpython-{system.name[6:]}.0-linux-x86_64-gnu"
    desk.write(managed / "bin" / system.name, system.read_bytes(), 0o755)
    desk.sh(
        f"mkdir lib; ln -s /usr/lib/{system.name} lib; ln -s {system.name} bin/python3", managed
    )
    wheel = desk.write("site/tiny-1.0-py3-none-any.whl", "")
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("tiny.py", "print('tiny')")
        files.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        )
        files.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr("tiny-1.0.dist-info/RECORD", "")
    desk.write("site/small/package.json", '{"name": "small", "version": "1.0.0"}')
    desk.write("site/small/index.js", "console.log('small')")
    quiet = "--offline --no-audit --no-fund --no-update-notifier --loglevel=error"
    desk.sh(f"npm pack {quiet} ./small", desk.home / "site")
    with serving(desk.home / "site") as site:
        install = f"uv pip install -q --no-index {site}/{wheel.name}"
        desk.sh(
            f"""uv venv -q --offline -p {managed}/bin/python3; {install}; uv pip uninstall -q tiny
            echo {{}} > package.json
            npm install {quiet.removeprefix("--offline")} --registry {site} {site}/small-1.0.0.tgz
            rm -r node_modules"""
        )
    before = [state_of(desk.home / cache) for cache in [".cache/uv", ".npm"]]
    out = desk.inside(
        f"""{install} --offline; .venv/bin/python -c 'import sys, tiny; print(sys.base_prefix)'
        npm ci {quiet} > /dev/null; node -e 'require("small")'; npm cache verify > /dev/null""",
        "--no-network",
    )
    assert out.split() == ["tiny", str(managed), "small"]
    assert [state_of(desk.home / cache) for cache in [".cache/uv", ".npm"]] == before


def test_this_machines_own_cargo_and_python_work(desk):
    desk.env |= {
        name: value for name, value in os.environ.items() if name.endswith(("_HOME", "_ROOT"))
    }
    desk.env |= {"HOME": str(Path.home()), "SANDBANK_DATA_DIR": str(desk.data_dir)}
    desk.env["PATH"] = f"{Path(shutil.which('cargo')).parent}:{os.environ['PATH']}"
    # Sandbank itself depends on it, so it is in the cache.
    package = '[package]\nname = "app"\nedition = "2021"\n[dependencies]\nitoa = "1"\n'
    desk.write("src/project/Cargo.toml", package)
    desk.write(
        "src/project/src/main.rs", 'fn main() { println!("{}", itoa::Buffer::new().format(42)) }'
    )
    desk.sh(f"{sys.executable} -m venv --without-pip .venv")
    versions = "python3 -V; .venv/bin/python -c 'import ssl, sys; print(sys.base_prefix)'"
    out = desk.inside(f"cargo run -q --offline; {versions}", "--no-network")
    assert out == f"42\n{desk.sh(versions)}"


def test_a_project_cannot_name_other_folders_as_its_environment(desk):
    key = desk.write("keys/bin/deploy", TOKEN, 0o755)
    desk.write("src/project/.venv/pyvenv.cfg", f"home = {key.parent}\n")
    desk.sh(f"mkdir .venv/bin; ln -s {key} .venv/bin/python; ln -s {key} .venv/bin/tool")
    desk.put_on_path("src/project/.venv/bin")
    desk.work("test ! -e ~/keys")


def test_tools_follow_the_path_of_each_visit(desk):
    desk.work("! command -v late")
    desk.script("bin/late", "echo late")
    desk.put_on_path("bin")
    out, said = desk.work("late; sleep 600 > /dev/null 2>&1 &")
    assert out == "late" and f"{desk.home}/bin" in said

    desk.script("more/later", "echo later")
    desk.put_on_path("more")
    assert "they come after a stop" in desk.work("pgrep sleep; ! command -v later")[1]
    desk.cli("shutdown")
    assert desk.inside("later") == "later"
    assert "stay behind" in desk.work("test ! -e ~/bin", "--no-tools", "--name", "bare")[1]


def test_they_stay_behind_with_a_remote_server(desk, server):
    desk.script("bin/mine", "true")
    desk.put_on_path("bin")
    desk.env |= {"SANDBANK_URL": server.url, "SANDBANK_API_KEY": server.key}
    out, said = desk.work(f"pwd; git config user.email; test ! -e {desk.home}/bin")
    assert out.split() == [str(desk.project), "ann@example.com"]
    assert "toolchains and their caches stay behind" in said and "remote" in said
    desk.cli("work", "--rm", "--force")


def test_a_named_server_shows_only_what_it_could_grant(desk, start_server):
    allowed, other = [
        desk.script(f"{name}/{name}", f"echo {name}").parent for name in ["aye", "nay"]
    ]
    server = start_server(config=f'[[grants]]\npath = "{allowed}"')
    request = {"tools": [{"path": str(allowed)}, {"path": str(other), "cache": True}]}
    info = server.call("POST", "/api/v1/sandboxes", request).json()
    assert len(info["warnings"]) == 1 and "config does not allow it" in info["warnings"][0]

    tenant = server.tenant("guest")
    assert tenant.call("POST", "/api/v1/sandboxes", request).status == 403
    with tenant.create() as box:
        assert tenant.call("PATCH", f"/api/v1/sandboxes/{box.id}", request).status == 403
    escape = {"tools": [{"path": str(allowed), "hidden": ["../x"]}]}
    assert server.call("POST", "/api/v1/sandboxes", escape).status == 400

    desk.put_on_path("aye", "nay")
    desk.env |= {"SANDBANK_URL": f"unix://{server.data_dir}/sandbank.sock"}
    desk.env |= {"SANDBANK_API_KEY": server.key}
    out, said = desk.work(f"aye; test ! -e {other}")
    assert out == "aye" and f"left out {other}: the server's config does not allow it" in said

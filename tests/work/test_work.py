"""`sandbank work`: one kept sandbox for a checkout."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from support.users import ORDINARY_USERS

for_everyone = pytest.mark.without_root(*ORDINARY_USERS)
AUTHOR = 'Ann "Å" Lee <ann@example.com>'
COMMIT = (
    "echo two >> a.txt && git add a.txt && git commit -qm second && git log -1 --format='%an <%ae>'"
)


def sandboxes(desk, **options):
    return json.loads(desk.cli("work", "--list", "--json", **options).stdout)


@for_everyone
def test_it_is_kept_at_the_same_path_and_entered_from_any_folder(desk):
    lib = desk.project / "lib"
    out, said = desk.work(f"pwd; {COMMIT}; echo kept > ~/note", cwd=lib)
    assert out.splitlines() == [str(lib), AUTHOR]
    assert f"with a copy of {desk.project}" in said and "sandbank apply" in said
    assert (lib / "a.txt").read_text() == "one\n"

    desk.cli("shutdown")
    out, said = desk.work("pwd; cat lib/a.txt ~/note; git log --format=%s")
    assert out.split() == [str(desk.project), "one", "two", "kept", "second", "first"]
    assert "made the sandbox" not in said and "left out" not in said
    [info] = sandboxes(desk)
    assert info["expires_at_ms"] is None and info["track"]

    desk.cli("stop", info["name"])
    assert desk.inside("pwd", "--cwd", "lib") == str(lib)
    desk.cli("pause", info["name"])
    desk.work("exit 7", status=7)
    assert desk.cli("work", input=b"echo $0 $PWD").stdout.split() == [b"bash", bytes(desk.project)]


def test_names_give_several_and_each_can_be_removed(desk):
    desk.work("echo a > ~/mine", "--name", "a")
    desk.work("test ! -e ~/mine")
    other = desk.write("elsewhere/project/sub/file", "").parent
    desk.work("test ! -e ~/mine", "--name", "a", cwd=other.parent)
    # With no git, the folder that has a sandbox is the root.
    assert desk.inside("ls ..", "--name", "a", cwd=other) == "sub"
    rows = desk.cli("work", "--list").stdout.decode().splitlines()
    assert sorted(row.split()[0] for row in rows[1:]) == ["-", "a"]

    desk.cli("work", "--rm", "--force", "--name", "a")
    assert len(sandboxes(desk)) == len(sandboxes(desk, cwd=other)) == 1
    assert b"no such sandbox" in desk.cli("work", "--rm", "--name", "a", status=125).stderr
    assert "--name takes" in desk.work("true", "--name", "a/b", status=125)[1]
    assert "home folder" in desk.work("true", cwd=desk.home, status=125)[1]


@pytest.mark.parametrize("above", ["/root", "/home", "/srv"])
def test_a_checkout_may_be_anywhere(desk, above):
    with tempfile.TemporaryDirectory(prefix="sandbank-test é ", dir=above) as top:
        shutil.copytree(desk.project, Path(top, "app"))
        out = desk.inside(f"pwd; {COMMIT}", cwd=Path(top, "app/lib"))
        assert out.splitlines() == [f"{top}/app/lib", AUTHOR]


@for_everyone
def test_worktrees_and_submodules_work(desk):
    desk.sh(
        """git clone -q . ../library
        git -c protocol.file.allow=always submodule -q add ../library vendor
        git commit -qm vendor
        git remote add origin https://ann:hunter2@example.com/project.git
        git worktree add -q ../tree -b topic
        git -C ../tree -c protocol.file.allow=always submodule -q update --init
        echo private > untracked"""
    )
    tree = desk.home / "src/tree"
    script = f"""{COMMIT}; cd ../../lib; {COMMIT}; git branch --show-current
        git remote get-url origin; test ! -e {desk.project}/untracked"""
    out = desk.inside(script, cwd=tree / "vendor/lib")
    assert out.splitlines() == [AUTHOR, AUTHOR, "topic", "https://example.com/project.git"]
    assert desk.inside("git status --short", cwd=tree) == "M vendor"
    assert len(sandboxes(desk, cwd=tree)) == 1 and not sandboxes(desk)
    assert desk.sh("git log -1 --format=%s topic") == "vendor"

    desk.cli("apply", cwd=tree / "lib")
    assert (
        (tree / "lib/a.txt").read_text() == (tree / "vendor/lib/a.txt").read_text() == "one\ntwo\n"
    )
    for folder in [tree, tree / "vendor"]:
        assert desk.sh("git log -1 --format=%s sandbank/work", cwd=folder) == "second"


@pytest.mark.parametrize(("bare", "path"), [(".bare", "main"), ("bare.git", "bare.git/main")])
def test_a_worktrees_new_commits_come_in(desk, bare, path):
    tree = desk.home / "src" / path
    desk.sh(f"git clone -q --bare . ../{bare}; git -C ../{bare} worktree add -q {tree} main")
    assert desk.inside("git status --short; git log --format=%s", cwd=tree) == "first"
    desk.sh(COMMIT, cwd=tree / "lib")
    out = desk.inside("git status --short; git log --format=%s", cwd=tree)
    assert out.split() == ["second", "first"]


def test_a_worktrees_index_follows_the_hosts_commits(desk):
    desk.sh("git worktree add -q ../tree -b topic")
    tree = desk.home / "src/tree"
    desk.work("touch lib/a.txt; git status", cwd=tree)
    desk.sh("echo host >> lib/a.txt; git commit -qam host", cwd=tree)
    out, told = desk.work("git log -1 --format=%s; git status -s", cwd=tree)
    assert out == "host" and "conflict" not in told
    desk.work("git commit -q --allow-empty -m box", cwd=tree)
    desk.sh("git switch -qc other; git commit -q --allow-empty -m mine", cwd=tree)
    out, told = desk.work("git status -sb", cwd=tree)
    assert out == "## topic" and "conflict" not in told


def test_options_given_again_update_it_or_are_refused_by_name(desk):
    desk.work("true", "--memory", "256MiB", "--allow", "a.example.com")
    for _ in range(2):
        desk.work("true", "--cpus", "1", "--deny", "b.example.com")
    [info] = sandboxes(desk)
    assert (info["limits"]["memory"], info["limits"]["cpus"]) == (256 << 20, 1)
    rules = json.loads(desk.cli("network", info["id"], "--json").stdout)
    assert (rules["allow"], rules["deny"]) == (["a.example.com"], ["b.example.com"])

    for option in [
        "--nested",
        "--image=alpine",
        "--disk=1GiB",
        "--grant=/srv:/mnt",
        "--volume=v:/v",
    ]:
        said = desk.work("true", "--memory", "1GiB", option, status=125)[1]
        assert f"{option.split('=')[0]} cannot change" in said
    assert sandboxes(desk)[0]["limits"] == info["limits"]


def test_the_manifest_is_approved_once_and_again_when_it_changes(desk):
    show = ["work", "-T", "--", "sh", "-c", "echo mode=$MODE"]
    desk.write("src/project/sandbank.toml", 'env.MODE = "one"\nlimits.cpus = 1\n# \x1b[2J\n')
    said = desk.cli(*show, input=b"y\n", status=125).stderr
    assert b'env.MODE = "one"' in said and b"not approved" in said and b"\x1b" not in said
    desk.write("src/project/sandbank.toml", 'env.MODE = "one"\nlimits.cpus = 1\n')
    assert desk.on_terminal(*show, typed="\n")[0] == 125
    assert not sandboxes(desk)

    status, shown = desk.on_terminal(*show, typed="y\n")
    assert status == 0 and 'env.MODE = "one"' in shown and "mode=one" in shown
    desk.work("echo 'env.MODE = \"agent\"' > sandbank.toml", "--cpus", "0.5")
    assert desk.inside("echo $MODE") == "one"
    assert sandboxes(desk)[0]["limits"]["cpus"] == 0.5

    desk.cli("apply")
    assert b'env.MODE = "agent"' in desk.cli(*show, status=125).stderr
    desk.write("src/project/sandbank.toml", 'env.MODE = "two"\nlimits.cpus = 1\n')
    assert b"has changed" in desk.cli(*show, status=125).stderr
    assert desk.inside("echo $MODE", "--no-manifest") == "one"
    assert "mode=two" in desk.on_terminal(*show, typed="yes\n")[1]
    assert sandboxes(desk)[0]["limits"]["cpus"] == 1

    desk.write("src/project/sandbank.toml", "limits.cpus = 1\n")
    assert desk.inside("echo ${MODE-unset}", "--manifest", "sandbank.toml") == "unset"
    (desk.project / "sandbank.toml").unlink()
    assert "sandbank.toml is gone" in desk.work("true", "--name", "new")[1]

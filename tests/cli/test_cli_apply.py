"""`sandbank diff` with no argument, `sandbank apply`, and re-entering with `sandbank work`."""

import os
import pty
import random
import re
import signal
import subprocess

import pytest

from sandbank import Sandbox, Store
from support import PATIENCE, Proxy
from support.cli import Cli
from support.data import MIB, noise
from support.folders import shell, tree


class Checkout:
    """A repository with `a` and `src/b`, of 20 lines each."""

    def __init__(self, server, tmp_path):
        self.server, self.path, home = server, tmp_path / "project", tmp_path / "home"
        self.path.mkdir()
        home.mkdir()
        self.proxy = Proxy(server)
        own = {"HOME": str(home), "PATH": "/usr/bin:/bin", "SANDBANK_URL": self.proxy.url}
        self.cli = Cli(server.env | own | {"XDG_CONFIG_HOME": str(home / ".config")}, self.path)
        self.host("""git config --global user.name Ann; git config --global user.email a@b
            git init -qb main; mkdir src; seq 20 | tee a src/b; echo /out > .gitignore
            git add .; git commit -qm one""")

    def host(self, script):
        return shell(self.path, script, env=self.cli.env)

    def work(self, script, *options):
        done = self.cli("work", *options, "--", "sh", "-ec", script)
        self.told = done.stderr.decode()
        return done.stdout.decode()

    def apply(self, *arguments, **options):
        return self.cli("apply", *arguments, **options).stderr.decode()

    def waiting(self, *options):
        return re.findall(r"^diff --git a/(\S+)", self.cli.text("diff", *options), re.MULTILINE)

    def files(self):
        return {path: it for path, it in tree(self.path).items() if path.split("/")[0] != ".git"}

    def ends(self, name):
        lines = (self.path / name).read_text().split()
        return lines[0], lines[-1]

    def sandboxes(self):
        return [one["id"] for one in self.cli.json("ls") if str(self.path) in str(one["metadata"])]


def checkout_on(server, tmp_path):
    checkout = Checkout(server, tmp_path)
    yield checkout
    for sandbox in checkout.sandboxes():
        checkout.cli("rm", sandbox)
    checkout.proxy.close()


@pytest.fixture
def checkout(server, tmp_path):
    yield from checkout_on(server, tmp_path)


@pytest.mark.without_root("subordinate", "single")
def test_changes_merge_both_ways_and_apply_in_parts(checkout):
    checkout.work("sed -i 1s/^/box/ a src/b; echo new > src/c; chmod +x src/c; ln -s a link")
    checkout.host("sed -i 20s/^/host/ a")
    assert checkout.waiting() == ["a", "link", "src/b", "src/c"]
    patch = checkout.cli("diff").stdout
    subprocess.run(["git", "apply", "--check"], input=patch, cwd=checkout.path, check=True)
    assert b"+box1" in patch and b"host" not in patch

    Cli(checkout.cli.env, checkout.path / "src")("apply", ".")
    assert (checkout.ends("a"), checkout.ends("src/b")) == (("1", "host20"), ("box1", "20"))
    assert checkout.waiting() == ["a", "link"]
    # What was applied is the base from now on, for both sides.
    checkout.host("sed -i 1s/box/mine/ src/b")
    assert checkout.work("head -1 src/b; tail -1 a; sed -i 1s/box/again/ a") == "mine1\nhost20\n"
    checkout.apply()
    assert (checkout.ends("a"), checkout.ends("src/b")) == (("again1", "host20"), ("mine1", "20"))
    assert checkout.host("readlink link; test -x src/c") == "a\n"
    before = checkout.files()
    assert "nothing was" in checkout.apply()
    assert (checkout.files(), checkout.waiting()) == (before, [])


def test_re_entering_sends_only_changes_and_sees_one_that_keeps_size_and_time(checkout):
    (checkout.path / "large").write_bytes(noise(MIB))
    checkout.work("true")
    checkout.host("cp -p a ../t; printf 9 1<> a; touch -r ../t a")
    before = checkout.proxy.request_bytes
    assert checkout.work("head -1 a") == "9\n"
    assert checkout.waiting() == []
    assert checkout.proxy.request_bytes - before < MIB // 4


@pytest.mark.parametrize(
    ("choice", "first"), [("ours", "host1"), ("theirs", "box1"), ("markers", "<<<<<<<")]
)
def test_a_conflict_changes_nothing_and_lasts_until_it_is_settled(checkout, choice, first):
    checkout.work("sed -i 1s/^/box/ a src/b; git commit -qam box")
    checkout.host("sed -i 1s/^/host/ a")
    before = tree(checkout.path)
    assert f"conflict in {checkout.path}/a" in checkout.apply(status=1)
    assert "+box1" in checkout.cli.text("diff", "--", "a")
    assert checkout.work("head -1 a") == "box1\n" and "conflict in" in checkout.told
    checkout.apply(status=1)
    assert tree(checkout.path) == before

    checkout.apply("--on-conflict", choice)
    assert (checkout.ends("a")[0], checkout.ends("src/b")[0]) == (first, "box1")
    assert checkout.work("head -1 a").split()[0] == first
    assert "conflict in" not in checkout.told and "commits" not in checkout.told
    assert checkout.waiting() == []


@pytest.mark.parametrize("trouble", ["an edit", "a new file", "a signal"])
def test_a_failure_midway_changes_nothing(checkout, trouble):
    checkout.host("echo old > z")
    checkout.work("echo box | tee a z zz; rm -r src; mkdir -p new/in; touch new/in/f")
    trap = checkout.proxy.hold(b"/content", reply_bytes=0)
    before = checkout.files()
    with checkout.cli.start("apply") as process:
        trap.wait()
        if trouble == "a signal":
            process.send_signal(signal.SIGINT)
        else:
            name = "z" if trouble == "an edit" else "zz"
            checkout.host(f"echo host > {name}")
            before[name] = tree(checkout.path)[name]
        trap.release()
        assert process.wait(PATIENCE) == (130 if trouble == "a signal" else 1)
    assert checkout.files() == before


def test_undo_keeps_later_edits_and_the_changes_wait_again(checkout):
    checkout.work("sed -i 1s/^/box/ a; rm -r src; mkdir new; touch new/f; git commit -qam box")
    assert "no apply" in checkout.apply("--undo", status=1)
    assert b"--force" in checkout.cli("work", "--rm", status=125).stderr
    before, waiting = checkout.files(), checkout.waiting()
    checkout.apply()
    checkout.host("sed -i 20s/^/host/ a")
    checkout.work("true")
    checkout.apply("--undo")
    assert checkout.ends("a") == ("1", "host20")
    assert checkout.files() | {"a": None} == before | {"a": None}
    assert checkout.host("git branch --format='%(refname:short)'") == "main\n"
    assert checkout.work("head -1 a; ls new") == "box1\nf\n"
    assert checkout.waiting() == waiting
    checkout.apply("--undo", status=1)

    assert "sandbank/work" in checkout.apply()
    checkout.host("sed -i 1s/box/mine/ a")
    before = checkout.files()
    assert "conflict in" in checkout.apply("--undo", status=1)
    assert checkout.files() == before


def test_i_asks_for_each_file_and_what_is_declined_goes_on_waiting(checkout):
    checkout.host("echo c > src/c")
    checkout.work("sed -i 1s/^/box/ a; mkdir no yes; touch no/f yes/f; rm -r src")
    before = checkout.files()
    done = checkout.cli("apply", "-i", input=b"?\ny\nn\nn\ny\ny\n")
    asked = re.findall(r"(?:Add|Change|Remove) (\S+) \[", done.stderr.decode())
    assert asked == ["a", "a", "no/f", "src/b", "src/c", "yes/f"] and b"+box1" in done.stdout
    assert set(checkout.files()) == {".gitignore", "a", "src", "src/b", "yes", "yes/f"}
    assert checkout.work("ls") == "a\nno\nyes\n"
    assert checkout.waiting() == ["no/f", "src/b"]
    checkout.apply("-i", input=b"")
    checkout.apply("--undo")
    assert checkout.files() == before


def test_an_edit_follows_a_file_that_the_host_moved(checkout):
    checkout.work("sed -i 1s/^/box/ a; touch other")
    checkout.host("mv a moved")
    checkout.apply("-i", input=b"n\ny\n")
    assert checkout.waiting() == ["moved"]
    checkout.apply()
    assert checkout.ends("moved") == ("box1", "20") and "a" not in checkout.files()


def test_ignored_paths_come_only_when_named(checkout):
    checkout.host("""mkdir out; echo 1 > out/tracked; git add -f out; echo '*.log' >> .gitignore
        echo mine >> .git/info/exclude""")
    checkout.work("""mkdir out/in src/__pycache__; touch out/x out/in/y src/__pycache__/b.pyc
        touch src/a.log mine src/kept.tmp; echo 2 > out/tracked""")
    assert checkout.waiting() == ["out/tracked", "src/kept.tmp"]
    before = set(checkout.files())
    assert "src/a.log" in checkout.apply("src")
    checkout.apply()
    assert set(checkout.files()) - before == {"src/kept.tmp"}
    checkout.apply("out/in", "src/a.log")
    assert set(checkout.files()) - before == {"src/kept.tmp", "out/in", "out/in/y", "src/a.log"}
    assert checkout.work("ls out") == "in\ntracked\nx\n"


@pytest.mark.parametrize("named", [[], ["out/untracked"]])
def test_an_ignored_file_that_both_sides_edited_is_merged(checkout, named):
    name = named[0] if named else "out/tracked"
    checkout.host("mkdir out; seq 20 | tee out/tracked out/untracked; git add -f out/tracked")
    checkout.work(f"sed -i 1s/.*/box/ {name}")
    checkout.host(f"sed -i '$s/.*/host/' {name}")
    checkout.work("true")
    checkout.apply(*named)
    assert checkout.ends(name) == ("box", "host")
    checkout.work(f"sed -i 1s/.*/again/ {name}")
    checkout.host(f"sed -i 1s/.*/mine/ {name}")
    assert "conflict" in checkout.apply(*named, status=1)


def test_diff_takes_paths_and_tells_of_commits_alone(checkout):
    checkout.work("echo box | tee a src/b")
    assert checkout.waiting("src") == checkout.waiting("./src/") == ["src/b"]
    assert "1 file changed" in checkout.cli.text("diff", "--stat", "a")
    assert b"--stat" in checkout.cli("diff", "--stat", *checkout.sandboxes(), status=1).stderr
    checkout.apply()
    checkout.work("git commit -qam box")
    done = checkout.cli("diff")
    assert done.stdout == b"" and b"has commits" in done.stderr


def test_re_entering_names_a_new_credential_once(checkout):
    checkout.work("true")
    checkout.host("echo KEY=1 > .env")
    checkout.work("test ! -e .env")
    assert "left out .env" in checkout.told
    checkout.work("true")
    assert checkout.told == ""


WHERE = "git branch --show-current; git log -1 --format=%s; git status -s"


@pytest.mark.parametrize(
    ("agent", "user"),
    [
        ("git add a", "git add a"),
        ("git commit -qam box", "git reset -q sandbank/work"),
        ("git commit -qam box", "git add a"),
    ],
)
def test_the_sandbox_follows_the_host_once_its_work_is_committed_there(checkout, agent, user):
    checkout.work(f"echo box >> a; {agent}")
    checkout.apply()
    checkout.host(f"{user}; echo host >> src/b; git commit -qam host")
    assert checkout.work(WHERE) == "main\nhost\n" and "both sides" not in checkout.told
    checkout.work("echo more >> a")
    checkout.host("git switch -qc topic; touch new; git add new; git commit -qm new")
    assert checkout.work(WHERE) == "topic\nnew\n M a\n"
    checkout.host("git switch -q --detach main")
    assert checkout.work(WHERE) == "host\n M a\n"
    assert checkout.waiting() == ["a"]


@pytest.mark.parametrize(
    ("agent", "applies", "stays"),
    [
        ("git commit -q --allow-empty -m box", False, "main\nbox\n"),
        ("echo box >> a; git commit -qam box", True, "main\nbox\n"),
        ("git switch -qc own", False, "own\none\n"),
    ],
)
def test_the_sandbox_keeps_its_own_commits_and_branch(checkout, agent, applies, stays):
    checkout.work(agent)
    if applies:
        checkout.apply()
    checkout.host("echo host >> src/b; git commit -qm host src/b")
    assert checkout.work(WHERE) == stays + " M src/b\n" and "stays on" in checkout.told


def test_commits_arrive_as_branches_and_nothing_else_in_git_changes(checkout):
    checkout.work("""git checkout -qb side; git commit -q --allow-empty -m side
        git checkout -q main
        echo box > a; git commit -qam two; touch .git/hooks/pre-commit; git config core.pager x""")
    checkout.cli("stop", *checkout.sandboxes())
    before = tree(checkout.path / ".git")
    told = checkout.apply()
    assert set(re.findall(r"held back (\S+): ", told)) == {".git/config", ".git/hooks/pre-commit"}
    changed = {path for path, it in tree(checkout.path / ".git").items() if before.get(path) != it}
    assert {path.split("/")[0] for path in changed} == {"objects", "refs", "logs"}
    subjects = "git fsck; git log --no-walk=unsorted --format=%s @ sandbank/work sandbank/work-side"
    assert checkout.host(subjects) == "one\ntwo\nside\n"
    assert "git's own" in checkout.apply(".git/hooks", status=1)

    checkout.work("git commit -q --amend -m amended")
    checkout.apply()
    assert checkout.host("git log --format=%s sandbank/work") == "amended\none\n"
    # A branch that the user has built on is not moved.
    checkout.host(
        "git branch -f sandbank/work $(git commit-tree -p sandbank/work -m mine HEAD^{tree})"
    )
    checkout.work("git commit -q --amend -m last")
    assert "sandbank/work-2" in checkout.apply()
    assert checkout.host("git log -1 --format=%s sandbank/work") == "mine\n"


def test_the_hosts_commits_come_in_and_do_not_come_back(checkout):
    checkout.work("true")
    checkout.host("echo host > a; git commit -qam two")
    assert checkout.work("git log -1 --format=%s; git status -s") == "two\n"
    checkout.host("git commit -q --amend -m amended")
    assert "nothing was" in checkout.apply()
    checkout.work("git commit -q --allow-empty -m box")
    log = "git log --no-walk=unsorted --format=%s @ sandbank/host/heads/main"
    checkout.host("git commit -q --allow-empty -m three")
    assert checkout.work(log) == "box\nthree\n" and "sandbank/host/heads/main" in checkout.told


def test_a_malformed_commit_is_refused(checkout):
    checkout.work(r"""echo box > a
        printf 'tree %s\nauthor nobody\ncommitter nobody\n\nx\n' $(git rev-parse HEAD^{tree}) > ~/c
        git update-ref HEAD $(git hash-object --literally -w -t commit ~/c)""")
    before = checkout.files()
    assert "--no-commits" in checkout.apply(status=1)
    assert (checkout.files(), checkout.host("git branch")) == (before, "* main\n")
    checkout.apply("--no-commits")
    assert checkout.host("cat a") == "box\n"


def test_hooks_links_and_credentials_follow_the_rules_of_copy_back(checkout):
    checkout.host("git config core.hooksPath hooks; echo HUSH > .env")
    checkout.work("mkdir hooks; touch hooks/pre-push .env; ln -s /etc etc; echo box | tee a .npmrc")
    told = checkout.apply()
    assert (
        set(re.findall(r"held back (\S+): ", told)) == {"hooks", "etc"} and "refused .env" in told
    )
    assert checkout.host("cat a .env .npmrc; ls") == "box\nHUSH\nbox\na\nsrc\n"
    # The host's is left out now, which is no removal.
    assert checkout.work("cat .npmrc .env") == "box\n"
    checkout.apply("--no-hold-back", "etc")
    assert checkout.host("readlink etc; ls") == "/etc\na\netc\nsrc\n"


def test_each_name_has_its_own_changes(checkout):
    assert "sandbank work" in checkout.apply(status=1)
    checkout.work("sed -i 1s/^/one/ a; git commit -qam one", "--name", "one")
    checkout.work("sed -i 20s/^/two/ a; touch two", "--name", "two")
    assert checkout.waiting("--name", "one") == ["a"]
    assert "sandbank/one" in checkout.apply("--name", "one")
    for bad in ["../elsewhere", "missing"]:
        assert bad in checkout.apply("--name", "two", bad, status=1)
    checkout.apply("--name", "two")
    assert checkout.ends("a") == ("one1", "two20")


def test_stat_counts_as_git_does(checkout):
    script = "sed -i -e 1,2d -e '9s/^/++/' a; rm src/b; printf '\\0' > 'b in'; echo -- > c"
    checkout.work(script)
    ours = checkout.cli.text("diff", "--stat")
    gits = checkout.host(f"{script}; git add -A; git diff --cached --stat --no-renames")
    assert ours.split() == re.sub("Bin .*", "Bin", gits).split()


def test_a_terminal_gets_colour_and_the_pager_and_no_control_character(checkout, tmp_path):
    checkout.work(r"printf 'x\033]0;title\007\n' > a; touch $(printf 'b\033[2J'); printf '\0' > c")
    checkout.host(f"git config core.pager 'cat > {tmp_path}/paged'")
    checkout.cli.env |= {"TERM": "xterm", "NO_COLOR": ""}
    checkout.cli.env.pop("GIT_PAGER", None)
    ours, theirs = pty.openpty()
    with open(ours), open(theirs):
        for options in [["--stat"], []]:
            with checkout.cli.start("diff", *options, stdout=theirs) as process:
                assert process.wait(PATIENCE) == 0
            paged = (tmp_path / "paged").read_text()
            assert "\x1b[32m+" in paged and "\x1b[31m-" in paged
            assert not re.search("[\x00-\x09\x0b-\x1f]", re.sub("\x1b\\[\\d*m", "", paged))
    assert r"+x\u{1b}]0;title" in paged and "Binary files differ" in paged
    assert b"+x\x1b]0;title" in checkout.cli("diff").stdout


def test_the_base_outlives_retention_and_a_prune_and_a_purge_leaves_nothing(start_server, tmp_path):
    server = start_server(config="[history]\nkeep_automatic = 1")
    for checkout in checkout_on(server, tmp_path):
        store = Store(**server.access)
        checkout.work("sed -i 1s/^/box/ a")
        checkout.host("touch mine")
        checkout.work("touch src/c")
        checkout.apply("a")
        checkout.work("touch src/d")
        store.gc()
        store.prune()
        checkout.apply("--undo")
        assert checkout.waiting() == ["a", "src/c", "src/d"]
        purged = checkout.cli("rm", "--purge", *checkout.sandboxes())
        assert b"kept" not in purged.stdout + purged.stderr
        assert store.list(all=True) == [] and not os.listdir(server.data_dir / "layers")


def test_another_server_on_the_store_keeps_the_base(start_server, minio, tmp_path):
    config = minio.config("linked") + "\n[history]\nkeep_automatic = 1"
    server, other = (start_server(config=config) for _ in range(2))
    for checkout in checkout_on(server, tmp_path):
        checkout.work("sed -i 1s/^/box/ a src/b")
        checkout.apply("a")
        checkout.work("touch c")
        Store(**other.access).gc()
        checkout.apply("--undo")
        assert checkout.waiting() == ["a", "c", "src/b"]
        checkout.cli("rm", "--purge", *checkout.sandboxes())
        assert Store(**server.access).list(all=True) == []


class Model:
    """Each file has three slots, far enough apart that they merge on their own."""

    NAMES = ("f", "d/g", "d/e/h")

    def __init__(self):
        self.base = {(name, slot): "0" for name in self.NAMES for slot in range(3)}
        self.host, self.box, self.last = dict(self.base), dict(self.base), None

    @staticmethod
    def text(side, name):
        return "".join(
            f"{slot}={side[name, slot]}\n{slot}a\n{slot}b\n{slot}c\n" for slot in range(3)
        )

    @staticmethod
    def merge(base, ours, theirs, names):
        """Gives the result, in which ours wins, and the files with a conflict."""
        changed = [key for key in base if key[0] in names and theirs[key] != base[key]]
        conflicts = {key[0] for key in changed if ours[key] not in (base[key], theirs[key])}
        return ours | {key: theirs[key] for key in changed if ours[key] == base[key]}, conflicts

    def enter(self):
        self.box, conflicts = self.merge(self.base, self.box, self.host, self.NAMES)
        self.base = self.base | {
            key: value for key, value in self.host.items() if key[0] not in conflicts
        }

    def apply(self, names):
        host, conflicts = self.merge(self.base, self.host, self.box, names)
        if not conflicts:
            base = self.base | {key: value for key, value in self.box.items() if key[0] in names}
            self.last = (self.host, host, self.base, base) if host != self.host else self.last
            self.host, self.base = host, base
        return not conflicts

    def undo(self):
        if self.last is None:
            return False
        before, after, old_base, new_base = self.last
        host, conflicts = self.merge(after, self.host, before, self.NAMES)
        if not conflicts:
            moved = {key: value for key, value in old_base.items() if value != new_base[key]}
            self.host, self.base, self.last = host, self.base | moved, None
        return not conflicts


@pytest.mark.parametrize("seed", range(3))
def test_edits_entries_applies_and_undos_agree_with_a_model(checkout, seed, size):
    generator, model = random.Random(seed), Model()
    (checkout.path / "d/e").mkdir(parents=True)
    for name in Model.NAMES:
        (checkout.path / name).write_text(Model.text(model.host, name))
    checkout.work("true")
    box = Sandbox.connect(*checkout.sandboxes(), **checkout.server.access)
    for turn in range(1, size(30, 300)):
        name, slot = generator.choice(list(model.base))
        match generator.choice(["host", "box", "box", "enter", "apply", "apply", "undo"]):
            case "host":
                model.host = model.host | {(name, slot): str(turn)}
                status = (checkout.path / name).stat()
                (checkout.path / name).write_text(Model.text(model.host, name))
                os.utime(checkout.path / name, ns=(status.st_atime_ns, status.st_mtime_ns))
            case "box":
                model.box = model.box | {(name, slot): str(turn)}
                box.files.write(f"{checkout.path}/{name}", Model.text(model.box, name))
            case "enter":
                model.enter()
                checkout.work("true")
            case "apply":
                path = generator.choice([".", ".", "d", name])
                names = [one for one in Model.NAMES if path == "." or one.startswith(path)]
                checkout.apply("--no-commits", path, status=0 if model.apply(names) else 1)
            case "undo":
                checkout.apply("--undo", status=0 if model.undo() else 1)
        for name in Model.NAMES:
            assert (checkout.path / name).read_text() == Model.text(model.host, name), turn
            assert box.files.read(f"{checkout.path}/{name}") == Model.text(model.box, name), turn

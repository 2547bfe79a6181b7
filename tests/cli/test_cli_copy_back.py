"""`sandbank run --copy-back`"""

import os
import random
import re
import shutil

import pytest

from support import PATIENCE
from support.cli import Cli
from support.folders import shell, tree


@pytest.fixture
def cli(server, tmp_path):
    return Cli(server.env, tmp_path)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def copy_back(cli, project):
    """Runs `script` in a copy of the project and `meanwhile` in the project; gives the refusals."""

    def run(script, *options, meanwhile=":", status=0):
        script = f"echo; read go; {script}"
        arguments = ["--copy", "project", "--copy-back", *options, "sh", "-ec", script]
        with cli.start("run", *arguments) as process:
            assert process.stdout.readline() == b"\n", process.stderr.read()
            shell(project, meanwhile)
            run.told = process.communicate(b"\n", PATIENCE)[1].decode()
        assert process.returncode == status, run.told
        return set(re.findall(r"refused project/(.*?): ", run.told))

    return run


def test_every_kind_of_change_comes_back(copy_back, project, tmp_path):
    shell(
        project,
        """echo old | tee edited same-size mode removed to-folder to-link; ln -s edited link
        mkdir -p gone/deep to-file/in private; touch gone/deep/f to-file/in/f
        ln -s gone was-link""",
    )
    script = r"""echo newer > edited; chmod 755 mode; chmod 700 private; rm -r removed gone
        cp -p same-size t; echo new > same-size; touch -r t same-size; rm t
        rm -r to-folder to-file to-link was-link; mkdir to-folder was-link; echo 1 > to-file
        touch to-folder/f was-link/f; ln -s nowhere to-link; ln -sf mode link
        mkdir -p empty locked/in; echo 2 > locked/in/f; chmod 555 locked
        seq 200000 > "$(printf 'odd \377\n.')"; truncate -s 30M sparse"""
    expected = shutil.copytree(project, tmp_path / "expected", symlinks=True)
    shell(expected, script)
    assert copy_back(script) == set()
    assert tree(project) == tree(expected)
    assert (project / "sparse").stat().st_blocks < 1000


@pytest.mark.parametrize("seed", range(5))
def test_random_changes_come_back_as_if_made_here(copy_back, project, tmp_path, seed):
    generator = random.Random(seed)
    actions = ["echo {n} > {a}", "mkdir -p {a}", "rm -rf {a}", "mv -T {a} {b}", "chmod 75{n} {a}"]
    actions += ["rm -rf {a}; ln -sT nowhere/{n} {a}", "rm -rf {a}; mkdir -p {a}; touch {a}/x"]

    def step():
        a, b = ("/".join(generator.choices("xyz", k=generator.randint(1, 3))) for _ in "ab")
        action = generator.choice(actions).format(a=a, b=b, n=generator.randrange(8))
        return f"({action}) 2>/dev/null || :\n"

    setup, script = ("".join(step() for _ in range(count)) for count in (40, 20))
    shell(project, setup)
    expected = shutil.copytree(project, tmp_path / "expected", symlinks=True)
    shell(expected, script)
    assert copy_back(script) == set()
    assert tree(project) == tree(expected)


def test_what_changed_on_the_host_is_refused_and_kept_in_a_snapshot(cli, copy_back, project):
    shell(project, "echo old | tee edited stealthy mode deleted doomed touched alike clean")
    meanwhile = """echo host | tee edited doomed added; chmod 600 mode; rm deleted
        cp -p stealthy t; echo OLD > stealthy; touch -r t stealthy; rm t
        touch -d 2001-01-01 touched; echo box > alike"""
    script = "echo box | tee edited stealthy mode deleted added touched alike clean; rm doomed"
    refused = copy_back(script, meanwhile=meanwhile, status=125)
    assert refused == {"edited", "stealthy", "deleted", "doomed", "added"}
    assert {path.name: path.read_text().strip() for path in project.iterdir()} == {
        **dict.fromkeys(["edited", "doomed", "added"], "host"),
        **dict.fromkeys(["touched", "alike", "clean", "mode"], "box"),
        "stealthy": "OLD",
    }
    assert (project / "mode").stat().st_mode & 0o777 == 0o600
    [snapshot] = re.findall(r"the snapshot (\w+) holds", copy_back.told)
    assert cli.text("cp", f"{snapshot}:edited", "-") == "box"


def test_edits_at_two_ends_of_a_file_merge_and_a_conflict_takes_no_line(copy_back, project):
    shell(project, "seq 20 | tee apart close")
    script = "sed -i 1s/^/box/ apart close; sed -i 20s/^/box/ close"
    assert copy_back(script, meanwhile="sed -i 20s/^/host/ *", status=125) == {"close"}
    assert (project / "apart").read_text().split()[::19] == ["box1", "host20"]
    assert (project / "close").read_text().split()[::19] == ["1", "host20"]


def test_what_git_ignores_comes_back_too(copy_back, project):
    shell(project, "echo out > .gitignore")
    assert copy_back("mkdir out __pycache__; touch out/a __pycache__/b") == set()
    assert {"out/a", "__pycache__/b"} < set(tree(project))


def test_a_path_is_checked_again_as_it_is_written(server, proxy, project, tmp_path):
    shell(project, "echo old | tee being-fetched clean later")
    cli = Cli(server.env | {"SANDBANK_URL": proxy.url}, tmp_path)
    script = "echo from the box | tee being-fetched clean later new"
    writing = proxy.hold(b"/content", reply_bytes=0)
    with cli.start("run", "--copy=project", "--copy-back", "sh", "-ec", script) as process:
        writing.wait()
        assert len(list(project.glob(".sandbank-*"))) == 1
        shell(project, "echo OLD | tee being-fetched later new")
        writing.release()
        told = process.communicate(timeout=PATIENCE)[1].decode()
    assert process.returncode == 125
    assert set(re.findall(r"refused project/(.*?): ", told)) == {"being-fetched", "later", "new"}
    assert {path.name: path.read_text() for path in project.iterdir()} == {
        **dict.fromkeys(["being-fetched", "later", "new"], "OLD\n"),
        "clean": "from the box\n",
    }


def test_many_changes_are_listed_and_not_asked_about_one_by_one(server, proxy, project, tmp_path):
    shell(project, "mkdir -p gone/in; touch $(seq 20) $(seq -f gone/in/%g 20)")
    script = "rm -r gone; echo box | tee $(seq 30); mkdir -p new/in; touch $(seq -f new/in/%g 20)"
    expected = shutil.copytree(project, tmp_path / "expected")
    shell(expected, script)
    cli = Cli(server.env | {"SANDBANK_URL": proxy.url}, tmp_path)
    cli("run", "--copy=project", "--copy-back", "sh", "-ec", script)
    assert tree(project) == tree(expected)
    assert proxy.count(b"/stat") < 10


def test_a_removed_folder_keeps_what_the_command_never_saw(copy_back, project):
    shell(project, "mkdir -p d/in swapped; touch d/plain d/in/edited d/secret.env")
    refused = copy_back(
        "rm -r d swapped; touch swapped",
        *("--exclude", "*.env"),
        meanwhile="echo host | tee d/in/edited d/in/new swapped/new",
        status=125,
    )
    assert refused == {"d/in/edited", "swapped"}
    assert set(tree(project)) == refused | {"d", "d/in", "d/in/new", "d/secret.env", "swapped/new"}
    assert copy_back("rm -r d", "--exclude", "*.env", status=125) == {"d/secret.env"}
    assert [path.name for path in (project / "d").iterdir()] == ["secret.env"]


def test_what_was_excluded_is_not_touched(copy_back, project):
    shell(project, "mkdir -p .git/hooks; echo secret > .env")
    before = tree(project)
    script = "mkdir -p .git/hooks; touch .git/hooks/pre-commit .env"
    assert copy_back(script, "--exclude", ".*", status=125) == {".git", ".env"}
    assert tree(project) == before


def test_a_folder_that_both_made_takes_the_files_of_both(copy_back, project):
    assert copy_back("mkdir d; touch d/box", meanwhile="mkdir d; touch d/host") == set()
    assert set(tree(project)) == {"d", "d/box", "d/host"}


def test_no_link_leads_a_write_out_of_the_folder(copy_back, project, tmp_path):
    shell(tmp_path, "mkdir outside; echo old | tee outside/f outside/g")
    shell(project, "mkdir by-host by-box; cp ../outside/* by-host; cp ../outside/* by-box; touch f")
    shell(project, "ln ../outside/f hard; ln ../outside/g hard-mode; ln -s ../outside old-link")
    before = tree(tmp_path / "outside")
    script = f"""echo box | tee by-host/f by-host/new f hard; rm by-host/g; chmod 700 hard-mode
        rm -r by-box old-link; ln -s {tmp_path}/outside by-box; mkdir old-link new
        echo box | tee old-link/f new/f"""
    meanwhile = "rm -r by-host f; ln -s ../outside by-host; ln -s ../outside new; ln -s new/f f"
    refused = copy_back(script, "--copy-back-all", meanwhile=meanwhile, status=125)
    assert refused == {"by-host", "by-host/f", "f", "new"}
    assert tree(tmp_path / "outside") == before
    assert (project / "by-box").is_symlink()
    assert (project / "hard").read_text() == (project / "old-link/f").read_text() == "box\n"


def test_owners_and_attributes_stay_and_no_setuid_bit_comes(copy_back, project):
    shell(project, "touch edited; chmod 4755 edited; chown 1234:2345 .; chown 4321:5432 edited")
    os.setxattr(project / "edited", "user.note", b"mine")
    copy_back("echo box | tee edited new; mkdir d; ln -s new link; chmod 6755 edited new d")
    found = {path.name: path.lstat() for path in project.iterdir()}
    assert {name: (status.st_uid, status.st_gid) for name, status in found.items()} == {
        **dict.fromkeys(["new", "d", "link"], (1234, 2345)),
        "edited": (4321, 5432),
    }
    assert not any(status.st_mode & 0o6000 for status in found.values())
    assert os.getxattr(project / "edited", "user.note") == b"mine"


def test_each_copy_gets_its_own_changes(cli, project, tmp_path):
    shell(tmp_path, "mkdir inner tools; echo old > single")
    copies = ["project", "inner:vendor", "single:/etc/app/", "tools:/lib/tools"]
    script = "touch a vendor/b /lib/tools/c /etc/app/beside ~/elsewhere; echo box > /etc/app/single"
    cli("run", *(f"--copy={copy}" for copy in copies), "--copy-back", "sh", "-ec", script)
    folders = {"project", "inner", "tools"}
    assert set(tree(tmp_path)) == folders | {"project/a", "inner/b", "tools/c", "single"}
    assert (tmp_path / "single").read_text() == "box\n"


def test_a_failed_command_keeps_its_status(copy_back, project):
    assert copy_back("touch made; mkfifo 'pi\x1bpe'; exit 3", status=3) == {r"pi\u{1b}pe"}
    assert set(tree(project)) == {"made"}


def test_a_copy_that_snapshots_cannot_see_is_no_success(cli, project):
    done = cli("run", "--copy=project:/dev/shm/p", "--copy-back", "touch", "made", status=125)
    assert b"/dev" in done.stderr

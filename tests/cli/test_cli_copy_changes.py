"""`--copy` sends only what changed, and the sandbox still has the folder exactly."""

import contextlib
import random
import secrets

import pytest

from sandbank import Sandbox, Store
from support import PATIENCE, Proxy
from support.cli import Cli
from support.data import MIB, noise
from support.folders import shell

LISTING = r"""find . -mindepth 1 \( -type d -printf '%P %m\n' \) -o -printf '%P %y %m %n %T@ %l\n' |
    LC_ALL=C sort; find . -type f -print0 | LC_ALL=C sort -z | xargs -0r md5sum"""


class Sender:
    """A folder with 1 MiB that never changes, and a count of what each command sends."""

    def __init__(self, server, tmp_path):
        self.server, self.proxy, self.path = server, Proxy(server), tmp_path / "project"
        self.cache = tmp_path / "cache"
        self.path.mkdir()
        (self.path / "large").write_bytes(noise(MIB))
        own = {"SANDBANK_URL": self.proxy.url, "XDG_CACHE_HOME": str(self.cache)}
        self.cli = Cli(server.env | own, self.path)

    def run(self, script, *options):
        before = self.proxy.request_bytes
        done = self.cli("run", "--copy", ".", *options, "sh", "-ec", script)
        self.was_whole, self.told = self.proxy.request_bytes - before > MIB, done.stderr.decode()
        return done.stdout.decode()

    def check(self, *, whole):
        assert self.run(LISTING) == shell(self.path, LISTING)
        assert self.was_whole == whole


@pytest.fixture
def sender(server, tmp_path):
    sender = Sender(server, tmp_path)
    yield sender
    sender.proxy.close()


@pytest.fixture
def own_sender(start_server, tmp_path):
    """With a server of its own."""
    sender = Sender(start_server(), tmp_path)
    yield sender
    sender.proxy.close()


@pytest.mark.without_root("subordinate", "single")
def test_every_kind_of_change_travels_alone(sender):
    shell(sender.path, "mkdir -p d/in gone/in; echo old | tee same d/in/f gone/in/f a; ln a d/b")
    sender.check(whole=True)
    for script in [
        "cp -p same ../t; echo new > same; touch -r ../t same",
        "rm -r gone; mv d e; chmod 700 e; ln -s e link; mkdir empty; mkfifo pipe",
        "echo more >> e/b; rm -r link e/in; mkdir link; echo 1 > e/in; truncate -s 9M sparse",
    ]:
        shell(sender.path, script)
        sender.check(whole=False)


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_arrive_exactly(sender, seed):
    generator = random.Random(seed)
    actions = ["echo {n} > {a}", "mkdir -p {a}", "rm -rf {a}", "mv -T {a} {b}", "chmod 75{n} {a}"]
    actions += ["ln -sT nowhere/{n} {a}", "ln -T {a} {b}", "rm -rf {a}; mkdir -p {a}; touch {a}/x"]
    actions += ["touch -r {a} ../t && echo {n} 1<> {a} && touch -r ../t {a}"]

    def step():
        a, b = ("/".join(generator.choices("xyz", k=generator.randint(1, 2))) for _ in "ab")
        action = generator.choice(actions).format(a=a, b=b, n=generator.randrange(8))
        return f"({action}) 2>/dev/null || :\n"

    for turn in range(8):
        shell(sender.path, "".join(step() for _ in range(12)))
        sender.check(whole=turn == 0)


def test_create_shares_the_sent_folder_whatever_its_place(sender, server):
    sender.run("echo from the box > large")
    before = sender.proxy.request_bytes
    made = sender.cli.text("create", "--copy", ".:/srv/deep/app", "--copy", ".:/root/app")
    assert sender.proxy.request_bytes - before < MIB // 10
    with Sandbox.connect(made, **server.access) as box:
        assert (
            box.run("cmp /srv/deep/app/large /root/app/large && touch /root/app/a").exit_code == 0
        )
        assert (
            box.files.read("/root/app/large", encoding=None) == (sender.path / "large").read_bytes()
        )


def test_a_copy_belongs_to_the_default_user(sender, server):
    shell(sender.path, "mkdir d; echo old > d/f; ln d/f twin")
    with server.create(user="nobody") as box:
        template = box.snapshot().id
    script = "find . -printf '%u:%g\\n' | sort -u; stat -c %h twin; echo new > large"
    assert sender.run(script, "--snapshot", template, "--copy-back") == "nobody:nogroup\n2\n"
    assert (sender.path / "large").read_text() == "new\n" and "back 1 change" in sender.told


def test_a_copy_merges_into_a_snapshot_and_wins_over_a_manifest(sender, box, tmp_path):
    box.run("mkdir d; echo snapshot | tee d/both d/own")
    shell(sender.path, "mkdir d; echo copy > d/both")
    assert sender.run("cat d/*", "--snapshot", box.snapshot().id) == "copy\nsnapshot\n"
    files = "".join(f'[[files]]\npath = "d/{name}"\ncontent = "m"\n' for name in ["both", "own"])
    (tmp_path / "m.toml").write_text(files)
    assert sender.run("cat d/*", "--manifest", "../m.toml") == "copy\nm"


def test_a_copy_into_a_volume_lands_in_it(sender):
    name = f"copy-{secrets.token_hex(4)}"
    sender.cli("volume", "create", name)
    sender.run("true", "--volume", f"{name}:/workspace")
    assert sender.cli.text("run", "--volume", f"{name}:/v", "ls", "/v") == "large"
    sender.cli("volume", "rm", name)


def test_each_run_gets_what_its_own_options_say(sender):
    shell(sender.path, "echo HUSH > .env; echo 1 > a.log; echo plain > later")
    for options, names in [
        (["--include", ".env"], ".env a.log large later"),
        ([], "a.log large later"),
        (["--exclude", "*.log"], "large later"),
        (["--include", ".env"], ".env a.log large later"),
        ([], "a.log large later"),
    ]:
        assert sender.run("LC_ALL=C ls -A", *options).split() == names.split()
    assert not sender.was_whole and "left out .env" in sender.told

    # The index decides too, and a file can become a credential.
    shell(sender.path, "git init -q; git add .env; echo AGE-SECRET-KEY-HUSH > later")
    assert sender.run("LC_ALL=C ls -A").split() == [".env", ".git", "a.log", "large"]
    shell(sender.path, "git rm -q --cached .env")
    assert sender.run("LC_ALL=C ls -A").split() == [".git", "a.log", "large"]


def test_a_lost_snapshot_or_cache_costs_only_a_whole_send(own_sender):
    sender = own_sender
    sender.check(whole=True)
    sender.cli("prune")
    shell(sender.path, "touch new")
    sender.check(whole=True)
    [cache] = sender.cache.glob("sandbank/sent/*")
    cache.write_bytes(cache.read_bytes()[:-40])
    sender.check(whole=True)
    sender.check(whole=False)

    # Between the send and the create.
    trap = sender.proxy.hold(b"POST /api/v1/sandboxes ", request_bytes=0)
    with sender.cli.start("run", "--copy", ".", "ls") as process:
        trap.wait()
        Store(**sender.server.access).prune()
        trap.release()
        assert process.communicate(timeout=PATIENCE)[0] == b"large\nnew\n"


def test_a_change_costs_a_small_layer(own_sender):
    for turn in range(3):
        shell(own_sender.path, f"echo {turn // 2} > f" if turn != 1 else ":")
        own_sender.run("true")
    layers = own_sender.server.data_dir / "layers"
    assert (len(list(layers.iterdir())), len(list(layers.rglob("large")))) == (2, 1)


def test_runs_at_once_each_get_the_folder(sender):
    sender.run("true")
    shell(sender.path, "echo new > f")
    with contextlib.ExitStack() as stack:
        arguments = ["run", "--copy", ".", "sh", "-c", LISTING]
        runs = [stack.enter_context(sender.cli.start(*arguments)) for _ in range(3)]
        listings = {run.communicate(timeout=PATIENCE)[0].decode() for run in runs}
    assert listings == {shell(sender.path, LISTING)}
    sender.check(whole=False)


def test_a_tenant_has_sent_folders_of_its_own(own_sender):
    sender, server = own_sender, own_sender.server
    sender.check(whole=True)
    [sent] = [one for one in Store(**server.access).list(all=True) if one.sandbox is None]
    ann = server.tenant("ann")
    sender.cli.env["SANDBANK_API_KEY"] = ann.key
    sender.check(whole=True)
    sender.check(whole=False)
    copies = [{"snapshot": sent.id, "path": "/workspace"}]
    assert ann.call("POST", "/api/v1/sandboxes", {"copies": copies}).status == 404


def test_no_track_keeps_nothing(own_sender):
    assert own_sender.run("ls", "--no-track") == "large\n"
    assert Store(**own_sender.server.access).list(all=True) == []

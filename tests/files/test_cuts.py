"""Broken connections, lost replies and cancels: the same scenarios for Python and TypeScript."""

import asyncio
import io
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbank import AsyncSandbox, Sandbox, errors
from support import wait_until
from support.data import member, tar_of
from support.scenarios import NEW, SCENARIOS
from support.waiting import PATIENCE

pytestmark = pytest.mark.without_root("subordinate", long=True)


class Actions:
    """Those that a scenario cancels are a single call, so that they serve `AsyncSandbox` too."""

    def __init__(self, box, folder, access, options):
        self.box, self.files, self.access, self.options = box, box.files, access, options
        self.folder, self.copy, self.data = folder, folder / "copy", (folder / "data").read_bytes()

    def upload(self):
        return self.files.upload(self.folder / "data", "f", **self.options)

    def download(self):
        return self.files.download("f", self.copy, **self.options)

    def write(self):
        return self.files.write("f", self.data, **self.options)

    def sleep(self):
        return self.box.run("sleep 1000")

    def stream(self):
        self.files.write("f", io.BytesIO(self.data))

    def read(self):
        self.copy.write_bytes(self.files.read("f", encoding=None))

    def open(self):
        with self.files.open("f", "rb") as file:
            self.copy.write_bytes(file.read())

    def append(self):
        self.files.write("f", self.data, append=True, **self.options)

    def batch(self):
        self.files.batch({"f": self.data}, append=True)

    def import_(self):
        self.files.import_tar(".", io.BytesIO((self.folder / "tar").read_bytes()))

    def run(self):
        self.box.run(f"printf {self.data.decode()} >> f")

    def start(self):
        self.box.start(f"printf {self.data.decode()} >> f").wait()

    def cat(self):
        self.copy.write_bytes(self.box.run("cat f").stdout_bytes)

    def shuffle(self):
        self.files.write("log", [b"once"], append=True)
        self.files.rename("log", "f")
        self.files.make_dir("gone")
        self.files.remove("gone")
        Sandbox.create(metadata={"twin of": self.box.id}, **self.access).delete()

    def watch(self):
        self.files.make_dir("/tmp/d")
        with self.files.watch("/tmp/d") as watch:
            self.box.run("cd /tmp/d && mkdir {0..29}")
            self.copy.write_text(" ".join(next(watch).path.split("/")[-1] for _ in range(30)))

    def folders(self):
        self.files.upload(self.folder, "/tmp/d")
        self.files.download("/tmp/d", self.folder / "back")
        (self.folder / "back" / "data").replace(self.copy)


class Python:
    def begin(self, scenario, box, folder, access):
        self._loop = asyncio.new_event_loop()
        name = scenario.action.replace("import", "import_")

        async def cancellable():
            proxied = await AsyncSandbox.connect(box.id, **access)
            await getattr(Actions(proxied, folder, access, scenario.options), name)()

        def play():
            if "cancel" in scenario.meanwhile:
                self._task = self._loop.create_task(cancellable())
                self._loop.run_until_complete(self._task)
            else:
                proxied = Sandbox.connect(box.id, **access)
                getattr(Actions(proxied, folder, access, scenario.options), name)()

        self._playing = ThreadPoolExecutor(1).submit(play)

    def cancel(self):
        self._loop.call_soon_threadsafe(self._task.cancel)

    def outcome(self):
        try:
            return self._playing.result(PATIENCE)
        except errors.SandbankError as error:
            return type(error).__name__
        except asyncio.CancelledError:
            return "cancelled"
        finally:
            self._loop.close()


class TypeScript:
    def __init__(self, node):
        self._node = node

    def _tell(self, **message):
        print(json.dumps(message), file=self._node.stdin, flush=True)

    def begin(self, scenario, box, folder, access):
        where = {"id": box.id, "url": access["url"], "apiKey": access["api_key"]}
        self._tell(action=scenario.action, options=scenario.options, folder=str(folder), **where)

    def cancel(self):
        self._tell(cancel=True)

    def outcome(self):
        return json.loads(self._node.stdout.readline())


@pytest.fixture(scope="module")
def python():
    return Python()


@pytest.fixture(scope="module")
def typescript(node_project):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", "test/actions.mjs"], cwd=node_project, **pipes) as node:
        yield TypeScript(node)
        node.kill()


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
@pytest.mark.parametrize("sdk", ["python", "typescript"])
def test_scenario(request, sdk, scenario, server, box, proxy, tmp_path):
    client = request.getfixturevalue(sdk)
    tar = tar_of(member("f", scenario.data)) if scenario.action == "import" else b""
    local = {"data": scenario.data, "tar": tar, "copy": b"old"}
    for name, content in local.items():
        (tmp_path / name).write_bytes(content)
    before = [] if scenario.before is None else [box.files.write("f", scenario.before)]
    traps = [getattr(proxy, kind)(pattern, **where) for kind, pattern, where in scenario.traps]

    client.begin(scenario, box, tmp_path, proxy.access)
    for event in scenario.meanwhile:
        traps[0].wait()
        if event == "cancel":
            client.cancel()
        elif event == "cut":
            proxy.cut_all()
        else:
            box.files.write("f", NEW, overwrite=event)
    if scenario.meanwhile not in [(), ("cancel",)]:
        traps[0].release()
    outcome = client.outcome()

    assert outcome in scenario.errors
    assert all(trap.sprung.is_set() for trap in traps)
    if outcome == "cancelled":
        assert server.staged_files() == 0
    wait_until(lambda: server.staged_files() == 0, "the staged file to go")
    assert all(command.exit_code is not None for command in box.commands())
    if scenario.after is not None and (outcome is None or scenario.happens):
        assert [info.name for info in box.files.list()] == ["f"]
        assert [box.files.read("f", encoding=None)] == [scenario.after]
    else:
        assert box.files.list() == before
    assert (tmp_path / "copy").read_bytes() in scenario.copies
    assert {path.name for path in tmp_path.iterdir()} - {"back"} == set(local)
    assert all(info.metadata != {"twin of": box.id} for info in Sandbox.list(**server.access))
    assert proxy.request_bytes < scenario.most_sent and proxy.reply_bytes < scenario.most_received

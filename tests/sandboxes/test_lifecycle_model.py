"""Many clients create, use and delete a few names at once, while their bucket stalls and fails.

The seed fixes what each client tries, though not how the clients interleave. So the model is a set
of rules that hold in any order:

- A name has one sandbox: the times in which two were seen under it never overlap.
- A sandbox that can be found is whole: it has its mount, and a fork has its original's files.
- A sandbox that was deleted is never seen again.
- A shutdown ends and leaves no process, and the next server has each sandbox that was kept.
"""

# ruff: noqa: F811

import contextlib
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbank import Sandbox, errors
from support import wait_until
from support.host import assert_nothing_is_left, descendants
from support.mounted import DATA, gate, stored  # noqa: F401

NAMES = ["a", "b", "c"]
CLIENTS = 6
ACTIONS = ["create"] * 3 + ["use"] * 3 + ["delete"] * 2
ACTIONS += ["pause", "stop", "resume", "fork", "time_out", "listing", "fault"]
# What a call may say when another client, or the bucket, got in its way.
RACES = (errors.SandboxGone, errors.AlreadyExists, errors.NotRunning, errors.MountFailed)


class World:
    def __init__(self, server, mount, gate):
        self.server, self.mount, self.gate = server, mount, gate
        self.is_stopping = False
        self.done = Counter()
        # By name and id: when each call that showed the sandbox began and ended.
        self.sightings = defaultdict(lambda: defaultdict(list))
        self.deleted_at, self.doomed = {}, set()

    def see(self, name, call):
        began = time.monotonic()
        box = call()
        self.sightings[name][box.id].append((began, time.monotonic()))
        return box

    def connect(self, name):
        return self.see(name, lambda: Sandbox.connect(name, **self.server.access))

    def create(self, name, chance):
        mounts = {DATA: self.mount} if chance.random() < 0.5 else {}
        options = {"name": name, "mounts": mounts, "metadata": {"mounts": str(len(mounts))}}
        self.see(name, lambda: self.server.create(**options))

    def use(self, name, chance):
        box = self.connect(name)
        metadata = box.info().metadata
        assert len(box.mounts()) == int(metadata["mounts"])
        if metadata["mounts"] == "1":
            # A read that a stop or a delete cuts short breaks its connection.
            with contextlib.suppress(errors.Unavailable):
                assert f" {DATA} " in box.files.read("/proc/self/mounts")
            box.files.write(f"{DATA}/{chance.getrandbits(64)}", "data")
        if "mark" in metadata:
            assert box.files.exists(metadata["mark"])
        # A stop may cut it short.
        with contextlib.suppress(errors.OutcomeUnknown):
            assert box.run("true").exit_code in (0, 137)

    def fork(self, name, chance):
        box, mark, new = self.connect(name), str(chance.getrandbits(64)), chance.choice(NAMES)
        box.files.write(mark, "")
        self.see(new, lambda: box.fork(name=new, metadata={"mark": mark}))

    def delete(self, name, chance):
        box = self.connect(name)
        self.doomed.add(box.id)
        if self.server.call("DELETE", f"/api/v1/sandboxes/{box.id}").status == 200:
            self.deleted_at[box.id] = time.monotonic()

    def time_out(self, name, chance):
        box = self.connect(name)
        self.doomed.add(box.id)
        box.set_timeout(chance.uniform(0.01, 0.3))

    def pause(self, name, chance):
        self.connect(name).pause()

    def stop(self, name, chance):
        self.connect(name).stop()

    def resume(self, name, chance):
        self.connect(name).resume()

    def listing(self, name, chance):
        names = [one.name for one in Sandbox.list(**self.server.access)]
        assert len(names) == len(set(names))

    def fault(self, name, chance):
        kind = chance.choice(["hold", "error", "lost reply"])
        fault = self.gate.fail(chance.choice(["GET", "PUT"]), kind=kind, times=2)
        threading.Timer(chance.uniform(0.05, 0.4), fault.end).start()

    def client(self, seed):
        chance = random.Random(seed)
        while not self.is_stopping:
            action = chance.choice(ACTIONS)
            try:
                with contextlib.suppress(*RACES):
                    getattr(self, action)(chance.choice(NAMES), chance)
                    self.done[action] += 1
            except (errors.SandbankError, OSError):
                if not self.is_stopping:
                    raise

    def check(self):
        for name, by_id in self.sightings.items():
            # It surely had the name from the end of the first call to the start of the last.
            held = {
                id_: (min(end for _, end in seen), max(began for began, _ in seen))
                for id_, seen in by_id.items()
            }
            for one, (first, last) in held.items():
                assert last <= self.deleted_at.get(one, last), f"{one} came back"
                for other, (its_first, its_last) in held.items():
                    overlaps = first < its_last and its_first < last
                    assert one == other or not overlaps, f"{one} and {other} were both {name}"

    def kept(self):
        return {id_ for by_id in self.sightings.values() for id_ in by_id} - self.doomed


@pytest.mark.timeout(600)
def test_the_rules_hold_among_many_clients(start_server, stored, gate, chance, size):
    server = start_server()
    world = World(server, stored.mount(gate.url), gate)
    for _ in range(size(1, 6)):
        world.is_stopping, goal = False, world.done.total() + size(200, 400)
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(world.client, chance.random()) for _ in range(CLIENTS)]

            def is_over(goal=goal, clients=clients):
                has_done_all = world.done.total() >= goal and set(world.done) == set(ACTIONS)
                return has_done_all or any(one.done() for one in clients)

            try:
                wait_until(is_over, "the clients", patience=300)
                processes = descendants(server.pid)
            finally:
                world.is_stopping = True
            assert server.stop() == 0
            for client in clients:
                client.result()
        assert_nothing_is_left(server, processes)
        world.check()

        world.server = server = start_server(data_dir=server.data_dir)
        found = Sandbox.list(**server.access)
        assert len({one.name for one in found}) == len(found)
        ids = {one.id for one in found}
        assert world.kept() <= ids and not ids & world.deleted_at.keys()
    assert set(world.done) == set(ACTIONS)

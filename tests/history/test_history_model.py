"""After random changes, history agrees with a full description of the tree."""

import contextlib
import random
from os.path import dirname

import pytest

from support.data import sh
from support.history import compared, kinds, state
from support.journal import scanning, settle, start_journal
from support.random_changes import TOPS, change

pytestmark = pytest.mark.without_root("subordinate")


def restore_one_path(box, rng, snapshot, then, now):
    folders = {path for path, entry in now.items() if entry["kind"] == "d"}
    chosen = rng.choice([path for path in sorted(then | now) if dirname(path) in folders])
    box.restore(snapshot, [chosen])
    inside = {path for path in then | now if f"{path}/".startswith(f"{chosen}/")}
    wanted = {path: now[path] for path in now.keys() - inside}
    wanted |= {path: then[path] for path in then.keys() & inside}
    restored = state(box, *TOPS)
    assert compared(wanted, restored) == {}, chosen
    return restored


# Each seed takes seconds, so only two of them run without root too. The others use the journal.
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.needs_root) for seed in range(2, 6))]
)
def test_history_agrees_with_the_tree(server, seed):
    rng, changed, has_journal, followed = random.Random(seed), 0, seed >= 2, None
    with contextlib.ExitStack() as stack:
        box = stack.enter_context(server.create())
        sh(box, "mkdir -p {x,y}/{x,y}; echo 0 | tee {x,y}/{z,x/x,y/z}; ln x/z z; ln y/z y/x/y")
        now = state(box, *TOPS)
        past = [(box.snapshot(), now)]
        for _ in range(12):
            if has_journal:
                if box is not followed:
                    start_journal(followed := box)
                settle(box)
            for _ in range(rng.randrange(1, 30)):
                change(box, rng, now)
            # Before the files are read, which would lead the journal to all of them.
            with scanning(server, "journal") if has_journal else contextlib.nullcontext():
                snapshot = box.snapshot()
            now = state(box, *TOPS)
            earlier, then = rng.choice(past)
            assert kinds(box.diff(earlier)) == compared(then, now)
            assert kinds(box.diff(snapshot, earlier)) == compared(now, then)
            changed += len(compared(past[-1][1], now))
            past.append((snapshot, now))

            step = rng.choice(["stay", "restore", "restore", "one path", "fork", "fork", "create"])
            if step == "restore":
                box.restore(earlier)
                now = then
            elif step == "one path":
                now = restore_one_path(box, rng, earlier, then, now)
            elif step == "fork":
                box = stack.enter_context(box.fork())
            elif step == "create":
                box, now = stack.enter_context(server.create(snapshot=earlier)), then
            assert state(box, *TOPS) == now, step
        for snapshot, then in past:
            box.restore(snapshot)
            assert state(box, *TOPS) == then
    assert changed > 20

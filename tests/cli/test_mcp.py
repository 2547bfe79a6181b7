"""`sandbank mcp`, through the official Python client."""

import asyncio
import contextlib
import re

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from sandbank import Sandbox
from support import PROGRAM, wait_until
from support.data import is_running, sh


class Agent:
    def __init__(self, session):
        self.session = session

    async def __call__(self, tool, fails=False, **arguments):
        result = await self.session.call_tool(tool, arguments)
        [content] = result.content
        assert bool(result.is_error) == fails, content.text
        assert len(content.text) < 110_000
        return content.text


@contextlib.asynccontextmanager
async def agent_on(server, *options, **variables):
    env = server.env | variables
    command = StdioServerParameters(command=str(PROGRAM), args=["mcp", *options], env=env)
    with open(server.log.with_name("mcp.log"), "a") as log:
        async with stdio_client(command, log) as streams, ClientSession(*streams) as session:
            await session.initialize()
            yield Agent(session)


async def test_an_agent_edits_runs_and_takes_it_all_back(server, box):
    box.files.write("app.py", "print('one')\nprint('one')\nprint('two')\n", mode=0o755)
    async with agent_on(server, box.id) as call:
        tools = {tool.name: tool for tool in (await call.session.list_tools()).tools}
        expected = "run read write edit list search snapshot log diff undo fork merge"
        assert " ".join(tools) == expected
        assert tools["read"].annotations.read_only_hint
        assert tools["edit"].input_schema["required"] == ["path", "old_text", "new_text"]

        assert "2 times" in await call("edit", True, path="app.py", old_text="one", new_text="1")
        assert "not in" in await call("edit", True, path="app.py", old_text="six", new_text="6")
        await call("edit", path="app.py", old_text="two", new_text="2")
        assert await call("read", path="app.py", start_line=3) == "     3\tprint('2')\n"
        await call("write", path="docs/a.md", content="é\n")
        ran = await call("run", command="python3 app.py >out; rm docs/a.md; echo oh >&2; exit 3")
        assert ran.startswith("exit code 3\n--- stderr\noh\n")
        assert ran.endswith("removed  /workspace/docs/a.md\nadded    /workspace/out\n")
        assert "no file changed" in await call("run", command="true")
        assert await call("list") == "app.py  (37 bytes)\ndocs/\nout  (10 bytes)\n"
        assert await call("search", pattern="^2|'2", glob="*.py") == "./app.py:3:print('2')\n"
        assert "nothing" in await call("search", pattern="-(", literal=True)
        patch = await call("diff", paths=["app.py"])
        assert "-print('two')\n+print('2')\n" in patch and "out" not in patch

        await call("undo")
        assert sh(box, "ls . docs").split() == [".:", "app.py", "docs", "docs:", "a.md"]
        await call("undo")
        await call("undo")
        assert "nothing" in await call("diff") and box.files.stat("app.py").mode == 0o755
        assert "no step" in await call("undo", True)


async def test_a_secret_reaches_a_sandbox_that_exists(server, box):
    async with agent_on(server, box.id, "--secret", "KEY@site.test", KEY="hush") as call:
        assert "sandbank-secret-" in await call("run", command="echo $KEY")
    assert box.info().secrets["KEY"].hosts == ["site.test"]


async def test_network_rules_reach_a_sandbox_that_exists(server, box):
    for options, denied in [(["--no-network"], []), (["--deny", "site.test"], ["site.test"])]:
        async with agent_on(server, box.id, *options) as call:
            await call("run", command="true")
        assert (box.network().enabled, box.network().deny) == (False, denied)


async def test_forks_and_snapshots_reach_only_the_agents_own(server, box, tmp_path):
    (tmp_path / "f").write_text("first")
    (tmp_path / ".env").write_text("KEY=1")
    before = Sandbox.list(**server.access)
    async with agent_on(server, "--copy", str(tmp_path), "--rm") as call:
        assert Sandbox.list(**server.access) == before
        assert ".env" not in await call("run", command="ls -A")
        saved = (await call("snapshot")).split()[-1]
        fork = (await call("fork")).split()[-1]
        await call("write", path="f", content="second", sandbox=fork)
        assert "first" in await call("read", path="f")
        await call("undo", snapshot=saved, paths=["f"], sandbox=fork)
        assert "first" in await call("read", path="f", sandbox=fork)
        assert "fork has given" in await call("list", True, sandbox=box.id)
        assert "another sandbox" in await call("undo", True, snapshot=box.snapshot().id)
        assert "colour" in await call("list", True, colour="red")
    wait_until(lambda: Sandbox.list(**server.access) == before, "the sandboxes to go")


async def test_an_agent_merges_a_fork_and_undoes_an_earlier_step(server, box, tmp_path):
    (tmp_path / "f").write_text("a\nb\nc\n")
    async with agent_on(server, "--copy", str(tmp_path), "--rm") as call:
        assert "no step" in await call("undo", True)
        fork = (await call("fork")).split()[-1]
        await call("edit", path="f", old_text="c", new_text="theirs", sandbox=fork)
        await call("edit", path="f", old_text="a", new_text="ours")
        step = (await call("log", path="f", limit=1)).split()[0]
        assert "changed  /workspace/f" in await call("merge", other=fork)
        await call("undo", step=step)
        assert (await call("read", path="f")).split()[1::2] == ["a", "b", "theirs"]

        await call("write", path="f", content="ours\n")
        await call("write", path="f", content="other\n", sandbox=fork)
        assert "/workspace/f" in await call("merge", True, other=fork)
        assert "conflict in /workspace/f" in await call("merge", other=fork, on_conflict="markers")
        for stranger in [box.id, box.snapshot().id]:
            await call("merge", True, other=stranger)


async def test_every_output_is_bounded_and_says_so(server):
    async with agent_on(server, "kept-by-mcp") as call:
        script = (
            "seq 300000 | tee n; printf %9000s x >wide; head -c9 /dev/zero >bin; touch f{1..600}"
        )
        ran = await call("run", command=script)
        assert re.search(r"stdout\n1\n.*\[cut: \d+ bytes.*\n300000\n.*\[cut: 503 more", ran, re.S)
        assert (await call("read", path="n")).endswith("from start_line 1001]")
        assert "cut" not in await call("read", path="n", start_line=9, end_line=10)
        assert "300000 lines" in await call("read", path="n", start_line=10**6)
        assert "[cut: the line has 9000 bytes]" in await call("read", path="wide")
        assert "not text" in await call("read", True, path="bin")
        for tool, arguments in [("list", {}), ("search", {"pattern": "1"}), ("diff", {})]:
            assert "\n[cut: " in await call(tool, **arguments)
        assert "timeout" in await call("run", command="sleep 100", timeout=0.2)
    with Sandbox.connect("kept-by-mcp", **server.access) as box:
        assert box.files.exists("n")


async def test_a_cancelled_run_ends_its_command(server, box):
    async with agent_on(server, box.id) as call:
        running = asyncio.create_task(call("run", command="sleep 1000"))
        await asyncio.to_thread(wait_until, lambda: is_running(box, "sleep"))
        running.cancel()
        await asyncio.to_thread(wait_until, lambda: not is_running(box, "sleep"))
        assert "empty" in await call("list")


async def test_noise_leaves_room_for_the_edit(server, box):
    box.files.batch({".gitignore": "build\n", "src.c": "old\n"})
    async with agent_on(server, box.id) as call:
        script = "git init -q; mkdir build; seq 99999 | split -l100 - build/; echo new >src.c"
        ran = await call("run", command=script + "; head -c 99999 /dev/urandom >picture")
        patch, names = await call("diff"), await call("diff", names_only=True)
        for text in [ran, patch, names]:
            assert "ignored  /workspace/build/ (1001 paths)" in text and len(text) < 1000
        assert "changed  /workspace/src.c" in ran and "changed  /workspace/src.c" in names
        logged = await call("log", limit=1)
        assert "changed  /workspace/src.c" in logged and "/workspace/build/ (at least " in logged
        assert "-old\n+new\n" in patch and "picture (a binary file)" in patch
        assert "\n+100\n" in await call("diff", paths=["build/aa"])


async def test_undo_kills_a_process_only_when_told_to(server, box):
    async with agent_on(server, box.id) as call:
        await call("run", command="mkdir d; cd d; sleep 4321 >/dev/null 2>&1 &")
        assert "has /workspace/d as its working folder" in await call("undo", True)
        assert "killed process" in await call("undo", stop_processes=True)
        assert not box.files.exists("d")


async def test_the_log_has_each_step_with_its_changes(server):
    async with agent_on(server, "--rm") as call:
        assert await call("log") == "[no steps]"
        await call("write", path="a", content="a")
        await call("run", command="touch f{10..29}")
        first = r"(st\w+) write /workspace/a\n  added    /workspace/a\n"
        second = r"(cm\w+) command touch .*/f19\n  \[cut: 20 paths changed in all\]\n"
        _, last = re.fullmatch(first + second, await call("log"), re.S).groups()
        assert re.fullmatch(first, await call("log", path="a"))
        assert f"give older_than {last}]\n{last} " in await call("log", limit=1)
        assert re.fullmatch(first, await call("log", older_than=last))

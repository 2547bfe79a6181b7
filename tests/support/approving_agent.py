"""An agent that pauses for approval. As a program, it approves the run on its standard input."""

import asyncio
import json
import sys

from agents import RunConfig, Runner, RunState, function_tool
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import Dir, File
from agents.sandbox.types import Permissions, User
from agents.testing import ScriptedModel, assistant_message, function_call

from sandbank.openai_agents import SandbankSandboxClient


@function_tool(needs_approval=True)
def publish() -> str:
    return "published"


def shell(script):
    return [function_call("exec_command", {"cmd": script}, call_id=script)]


def agent_with(*turns):
    out = Dir(group=User(name="ann"), permissions=Permissions.from_mode(0o770))
    return SandboxAgent(
        name="writer",
        model=ScriptedModel(list(turns)),
        tools=[publish],
        run_as="ann",
        default_manifest=Manifest(entries={"in.txt": File(content=b"ping\n"), "out": out}),
    )


def outputs(result):
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


async def approve(saved):
    report = shell("echo again >>out/notes; stat -c %U out/*; cat out/*")
    agent = agent_with(report, [assistant_message("done")])
    state = await RunState.from_json(agent, saved)
    state.approve(state.get_interruptions()[0])
    sandbox = SandboxRunConfig(client=SandbankSandboxClient())
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    result = await Runner.run(agent, state, run_config=config)
    return [result.final_output, *outputs(result)]


if __name__ == "__main__":
    print(json.dumps(asyncio.run(approve(json.load(sys.stdin)))))

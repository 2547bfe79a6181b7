"""An agent of the OpenAI Agents SDK, at work in a sandbox. Needs `sandbank[openai-agents]`."""

from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

from sandbank.openai_agents import SandbankSandboxClient, SandbankSnapshotSpec

# A script, so that this runs with no key. For a real agent, give a model's name instead.
count = function_call("exec_command", {"cmd": "wc -l notes.txt"}, call_id="1")
model = ScriptedModel([[count], [assistant_message("There are three notes.")]])

notes = Manifest(entries={"notes.txt": File(content=b"milk\neggs\nbread\n")})
agent = SandboxAgent(name="counter", model=model, default_manifest=notes)
sandbox = SandboxRunConfig(client=SandbankSandboxClient(), snapshot=SandbankSnapshotSpec())

config = RunConfig(sandbox=sandbox, tracing_disabled=True)
result = Runner.run_sync(agent, "How many notes are there?", run_config=config)
for item in result.new_items:
    if item.type == "tool_call_output_item":
        print("the agent saw:", item.output.splitlines()[-1])
print(result.final_output)

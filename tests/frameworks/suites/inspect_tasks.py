"""Tasks for `inspect eval`, which a test copies beside a Dockerfile. Nothing here names Docker."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import SandboxEnvironmentSpec


def answer(messages, tools, *_):
    """Passes the prompt to the tool, and repeats what that says."""
    said = messages[-1].text
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mock", said)
    elif tools[0].name == "bash":
        output = ModelOutput.for_tool_call("mock", "bash", {"command": said})
    else:
        output = ModelOutput.for_tool_call("mock", "text_editor", {"command": "view", "path": said})
    # Without this, the model would download a tokenizer to count with.
    output.usage = ModelUsage()
    return output


def asking(*samples, tool=bash, **options):
    model = get_model("mockllm/model", custom_outputs=answer)
    solver = [use_tools(tool()), generate()]
    return Task(list(samples), solver=solver, scorer=includes(), model=model, **options)


@task
def built():
    samples = [
        Sample(
            "echo x >>seen; echo $(id -un) $PWD $MODE $(cat copied made given prepared seen)",
            target=f"root /app built one two {word} {word.upper()} x\n",
            files={"given": f"{word}\n"},
            setup="tr a-z A-Z <given >prepared",
        )
        for word in ("three", "four")
    ]
    return asking(*samples, sandbox="sandbank", epochs=2)


@task
def configured():
    from sandbank.inspect_ai import SandbankConfig

    config = SandbankConfig(cwd="/tmp/here", sudo=False)
    sample = Sample("/tmp/here/note", target="was read", files={"note": "was read"})
    return asking(sample, tool=text_editor, sandbox=SandboxEnvironmentSpec("sandbank", config))


@task
def broken():
    sample = Sample("true", target="", setup="echo no luck >&2; exit 1")
    return asking(sample, sandbox="sandbank")

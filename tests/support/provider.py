"""Short ways to drive the provider for the OpenAI Agents SDK."""

import contextlib
import io
import json
import os
from pathlib import Path

import pytest

from sandbank import Sandbox
from sandbank.openai_agents import SandbankSandboxClient

# The SDK reads this at its first trace, and processes that the tests start inherit it.
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"


@pytest.fixture
def client(server):
    """Whatever sandboxes its test leaves are deleted."""
    before = {info.id for info in Sandbox.list(**server.access)}
    yield SandbankSandboxClient(**server.access)
    for info in Sandbox.list(**server.access):
        if info.id not in before:
            Sandbox.connect(info.id, **server.access).delete()


async def started(client, manifest=None, **options):
    session = await client.create(manifest=manifest, **options)
    await session.start()
    return session


def saved_state(client, session):
    """The session's state, by way of JSON."""
    text = json.dumps(client.serialize_session_state(session.state))
    return client.deserialize_session_state(json.loads(text))


async def resumed(client, session):
    again = await client.resume(saved_state(client, session))
    await again.start()
    return again


async def end(client, session):
    """What the runner does after every run, whether or not it failed."""
    with contextlib.suppress(Exception):
        await session.stop()
    await session.shutdown()
    await client.delete(session)


async def sh(session, script, **options):
    result = await session.exec(script, shell=["sh", "-ec"], **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout.decode()


async def put(session, path, content=b"", **options):
    await session.write(Path(path), io.BytesIO(content), **options)


async def get(session, path, **options):
    with await session.read(Path(path), **options) as file:
        return file.read()


async def names(session, path="."):
    return [Path(entry.path).name for entry in await session.ls(path)]


async def commands_run(session):
    return [entry.command.command for entry in await session.sandbox.log() if entry.command]

import asyncio
import inspect
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from sandbank import AsyncSandbox, Sandbox
from support import Proxy, Server


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test on an event loop of its own."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(
        test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    )
    return True


@pytest.fixture(scope="session", autouse=True)
def no_outside_server(tmp_path_factory):
    """Keeps every test away from the user's own server and data folder."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SANDBANK_")]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("xdg")))
        yield


def server_factory():
    # Not under pytest's own folder, which only its owner may enter.
    top = Path(tempfile.mkdtemp(prefix="sandbank-test-"))
    top.chmod(0o755)
    servers = []

    def start(**options):
        folder = Path(tempfile.mkdtemp(dir=top))
        folder.chmod(0o755)
        servers.append(Server(folder, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
        # pytest shows this only when the test has failed.
        print(f"The log of the server at {server.url} ends:\n{server.log.read_text()[-4000:]}")
    shutil.rmtree(top)


@pytest.fixture
def start_server():
    """`start_server(config=TOML, data_dir=...)` gives a Server that is stopped after the test."""
    yield from server_factory()


@pytest.fixture(scope="session")
def start_lasting_server():
    yield from server_factory()


@pytest.fixture(scope="session")
def server(start_lasting_server):
    """One server, with the default config, for all tests that do not disturb it."""
    return start_lasting_server()


@pytest.fixture
def box(server):
    with server.create() as box:
        yield box


@pytest.fixture
def proxy(server):
    proxy = Proxy(server)
    yield proxy
    proxy.close()


@pytest.fixture
def proxied_box(box, proxy):
    """The same sandbox as `box`, reached through `proxy`."""
    return Sandbox.connect(box.id, **proxy.access)


@pytest.fixture
def async_box(box, server):
    """The same sandbox as `box`."""
    return asyncio.run(AsyncSandbox.connect(box.id, **server.access))


@pytest.fixture
def proxied_async_box(box, proxy):
    return asyncio.run(AsyncSandbox.connect(box.id, **proxy.access))

import asyncio
import collections
import contextlib
import functools
import inspect
import os
import random
import subprocess
import tempfile
from pathlib import Path

import pytest

from sandbank import AsyncSandbox, Sandbox
from support import Proxy, Server
from support.bucket import Bucket
from support.disk import remove_files
from support.e2b import E2b
from support.typescript import install_package
from support.users import UID

# Files with few tests that take a minute or more.
LONGEST = {
    "test_ordinary_host.py",
    "test_cluster.py",
    "test_durability.py",
    "test_inspect.py",
    "test_trial_input.py",
    "test_trial_faults.py",
    "test_trial_crashes.py",
}


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="run the trials and suites at their full size"
    )
    parser.addoption("--seed", type=int, default=0, help="for the trials")


@pytest.fixture(scope="session")
def size(request):
    """`size(short, long)` gives the one that this run is for."""
    return lambda short, long: long if request.config.getoption("--long") else short


@pytest.fixture
def chance(request):
    return random.Random(f"{request.config.getoption('--seed')} {request.node.name}")


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    minio = Bucket(tmp_path_factory.mktemp("minio"))
    yield minio
    minio.close()


def pytest_generate_tests(metafunc):
    rerun = metafunc.definition.get_closest_marker("without_root")
    is_due = rerun and (metafunc.config.getoption("--long") or not rerun.kwargs.get("long"))
    if is_due and "server_user" in metafunc.fixturenames:
        metafunc.parametrize("server_user", ["root", *rerun.args], indirect=True)


def pytest_collection_modifyitems(config, items):
    unless_long = [] if config.getoption("--long") else ["long"]
    barred = {"subordinate": ["needs_root"], "single": ["needs_root", "needs_users"]}

    def can_run(item):
        user = item.callspec.params.get("server_user") if hasattr(item, "callspec") else None
        return not any(map(item.get_closest_marker, barred.get(user, []) + unless_long))

    items[:] = filter(can_run, items)
    # Workers take files in this order. One that began a long file last would run on alone.
    sizes = collections.Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in LONGEST, -sizes[item.path]))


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
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def server_factory(user="root"):
    # Not under pytest's own folder, which only its owner may enter.
    top = Path(tempfile.mkdtemp(prefix="sandbank-test-"))
    top.chmod(0o755)
    servers = []

    def start(**options):
        folder = Path(tempfile.mkdtemp(dir=top))
        folder.chmod(0o755)
        servers.append(Server(folder, **{"user": user} | options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
        # pytest shows this only when the test has failed.
        print(f"The log of the server at {server.url} ends:\n{server.log.read_text()[-4000:]}")
    for layer in top.glob("*/data/images/host-*/fs"):
        remove_files(layer)
    # Python's own removal recurses, and some trees are too deep for that.
    subprocess.run(["rm", "-rf", "--one-file-system", top], check=True)


@pytest.fixture
def open_folder():
    """A folder of the ordinary user's, who cannot enter `tmp_path`."""
    with tempfile.TemporaryDirectory(prefix="sandbank-open-") as folder:
        os.chown(folder, UID, UID)
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def server_user(request):
    """Whom `server` and `start_server` run as."""
    return getattr(request, "param", "root")


@pytest.fixture
def start_server(server_user):
    """`start_server(config=TOML, data_dir=...)` gives a Server that is stopped after the test."""
    yield from server_factory(server_user)


@pytest.fixture(scope="session")
def start_lasting_server():
    yield from server_factory()


@pytest.fixture(scope="session")
def lasting_server_of(start_lasting_server):
    return functools.cache(lambda user: start_lasting_server(user=user))


@pytest.fixture(scope="session")
def server(lasting_server_of, server_user):
    """One server, with the default config, for all tests that do not disturb it."""
    return lasting_server_of(server_user)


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


@pytest.fixture(scope="session")
def node_project(tmp_path_factory):
    """A folder outside the checkout, in which the npm package's tarball is installed."""
    # pytest's workers share the folder above their own.
    base = tmp_path_factory.getbasetemp()
    return install_package(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)


@pytest.fixture(scope="session")
def e2b_of():
    return functools.cache(E2b)


@pytest.fixture
def e2b(e2b_of, server):
    """Points E2B's SDK at `server`, and runs scripts for its other releases."""
    with e2b_of(server).in_this_process() as e2b:
        yield e2b


@pytest.fixture
def make_sbx(e2b):
    """`Sandbox.create` of E2B's SDK. What it makes is killed after the test."""
    # The import takes a second, which only these tests should pay.
    from e2b import Sandbox as E2bSandbox

    with contextlib.ExitStack() as made:
        yield lambda *args, **options: made.enter_context(E2bSandbox.create(*args, **options))


@pytest.fixture
def sbx(make_sbx):
    return make_sbx()


@pytest.fixture
def native(server):
    """Gives Sandbank's own handle on one of E2B's sandboxes."""
    return lambda sbx: Sandbox.connect(sbx.sandbox_id, **server.access)

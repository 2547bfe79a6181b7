import contextlib
import secrets

import pytest

from support.registry import Registry


@pytest.fixture
def name():
    return f"saved-{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry

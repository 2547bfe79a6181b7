import contextlib

import pytest

from support.internet import Internet


@pytest.fixture(scope="module")
def lasting_internet(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield Internet(tmp_path_factory.mktemp("internet"), cleanup)


@pytest.fixture
def internet(lasting_internet):
    lasting_internet.point()
    return lasting_internet

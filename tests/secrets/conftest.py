"""Every server here runs inside `support.internet`, where `keyed_site.py` has every name."""

import contextlib
import functools

import pytest

from support.keyed import KeyedSite


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield KeyedSite(tmp_path_factory.mktemp("internet"), cleanup)


@pytest.fixture(scope="session")
def keyed_server_of(site, start_lasting_server):
    return functools.cache(lambda user: site.start_sandbank(start_lasting_server, user=user))


@pytest.fixture(scope="session")
def server(keyed_server_of, server_user):
    return keyed_server_of(server_user)


@pytest.fixture
def box(server, site):
    with server.create(secrets=site.secrets) as box:
        yield box

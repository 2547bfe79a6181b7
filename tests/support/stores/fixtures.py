"""The stores as fixtures. Each starts when a module first asks for it."""

import contextlib
import functools

import pytest

from support.stores import azurite, box, google, minio

STORES = {"minio": minio, "azurite": azurite, "google": google, "box": box}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name):
            store = STORES[name].Store(tmp_path_factory.mktemp(name))
            stack.callback(store.close)
            return store

        yield start


@pytest.fixture(scope="module")
def sources(stores):
    return functools.cache(lambda name: stores(name).sources(stores(name).url))

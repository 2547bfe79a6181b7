"""The page of a sandbox's network. The server and the browser run inside `support.internet`."""

import contextlib

import pytest
from playwright.sync_api import expect

from sandbank import Network
from support.browser import chromium, open_console
from support.internet import Internet


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield Internet(tmp_path_factory.mktemp("internet"), cleanup)


@pytest.fixture(scope="module")
def browser(internet):
    with internet.host.visiting(), chromium() as browser:
        yield browser


def test_contacted_and_refused_hosts_are_listed(page, internet, start_server):
    server = internet.start_sandbank(start_server)
    server.url = f"http://127.0.0.1:{server.port}"
    box = server.create(network=Network(allow=["pypi.test"]))
    open_console(page, server, f"{box.id}/network")
    contacted, refused, rules = (page.locator(".section").nth(index) for index in range(3))
    expect(contacted).to_contain_text("None since")
    expect(rules).to_contain_text("Allowed: pypi.test")
    box.run("curl -sk --max-time 20 https://pypi.test/ https://npm.test/")
    expect(contacted.locator("code")).to_have_text(["pypi.test"])
    expect(refused.locator("code")).to_have_text(["npm.test"])
    expect(refused).to_contain_text("allow list")

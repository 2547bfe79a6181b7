import re

import pytest

from support.browser import chromium, open_console

OWN = re.compile(r"https?://(127\.0\.0\.1|[\w-]+\.localhost):|data:|file:")
# After ten seconds a note goes, and a late reply is called slow. A busy machine must cause neither.
PATIENT = """{
  const set = setTimeout;
  window.setTimeout = (call, ms) => set(call, ms === 10000 ? (window.tenSeconds ?? 1e9) : ms);
}"""


# Not for the session: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def context(browser):
    """No script of its pages may fail, and they may ask no other host for anything."""
    options = {"ignore_https_errors": True, "permissions": ["clipboard-read", "clipboard-write"]}
    with browser.new_context(**options) as context:
        context.add_init_script(PATIENT)
        faults = []
        context.on("weberror", lambda it: faults.append(it.error))
        context.on("request", lambda it: OWN.match(it.url) or faults.append(it.url))
        yield context
        assert faults == []


@pytest.fixture
def page(context):
    page = context.new_page()
    yield page
    assert page.evaluate("window.hacked") is None


@pytest.fixture
def visit(page, server, box):
    """`visit(tab)` signs in, and opens that tab of `box` or of another sandbox."""
    return lambda tab, box=box: open_console(page, server, f"{box.id}/{tab}")

import re

import pytest

from support.browser import chromium, open_console

OWN = re.compile(r"https?://(127\.0\.0\.1|[\w-]+\.localhost):|data:|file:")
# After ten seconds a note goes, and a late reply is called slow. A busy machine must cause neither.
PATIENT = """{
  const set = setTimeout;
  window.setTimeout = (call, ms) => set(call, ms === 10000 ? (window.tenSeconds ?? 1e9) : ms);
}"""
RESET = """() => {
  if (!document.querySelector("#toasts")) return false;
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  document.querySelector("#sign-out").click();
  document.querySelector("#toasts").replaceChildren();
  return true;
}"""
SIZE = {"width": 1280, "height": 720}


# Not for the session: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def faults():
    return []


@pytest.fixture(scope="module")
def context(browser, faults):
    options = {"ignore_https_errors": True, "permissions": ["clipboard-read", "clipboard-write"]}
    with browser.new_context(viewport=SIZE, **options) as context:
        context.add_init_script(PATIENT)
        context.on("weberror", lambda it: faults.append(it.error))
        context.on("request", lambda it: OWN.match(it.url) or faults.append(it.url))
        yield context


@pytest.fixture
def page(context, faults):
    """No script may fail, or ask another host for anything.

    To load the console costs as much as a test, so the page is signed out and used again.
    """
    faults.clear()
    page = context.pages[0] if context.pages else context.new_page()
    yield page
    hacked = page.evaluate("window.hacked")
    page.unroute_all()
    page.set_viewport_size(SIZE)
    page.mouse.move(0, 0)
    context.set_offline(False)
    for used in context.pages[1 if not hacked and page.evaluate(RESET) else 0 :]:
        used.close()
    assert (hacked, faults) == (None, [])


@pytest.fixture
def visit(page, server, box):
    """`visit(tab)` signs in, and opens that tab of `box` or of another sandbox."""
    return lambda tab, box=box: open_console(page, server, f"{box.id}/{tab}")

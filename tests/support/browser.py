"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

ATTACK = "<img src=x onerror=window.hacked=1>"
SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="9">'
SVG += "<script>top.hacked=1</script></svg>"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost",
]


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "the tests of the console need Chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


def open_console(page, server, place=""):
    page.goto(f"{server.url}/#key={server.key}")
    page.get_by_role("heading", name="Sandboxes").wait_for()
    page.goto(f"{server.url}/#/{place}")


def press(where, name):
    where.get_by_role("button", name=name, exact=True).click()

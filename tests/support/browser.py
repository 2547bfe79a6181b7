"""Headless Chromium, which can reach nothing but loopback, and steps that its tests share."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from support.waiting import PATIENCE

ATTACK = "<img src=x onerror=window.hacked=1>"
SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="9">'
SVG += "<script>top.hacked=1</script></svg>"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost",
]

expect.set_options(timeout=PATIENCE * 1000)


@contextlib.contextmanager
def chromium():
    # The first has no windows to build, and takes half the time.
    programs = ["chromium-headless-shell", "chromium", "chromium-browser"]
    program = next(filter(None, map(shutil.which, programs)), None)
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


def select_text(page, first, last=None):
    """Drags the mouse from the start of one element to the end of another."""
    start, end = first.bounding_box(), (last or first).bounding_box()
    page.mouse.move(start["x"] + 1, start["y"] + start["height"] / 2)
    page.mouse.down()
    page.mouse.move(end["x"] + end["width"] - 1, end["y"] + end["height"] / 2, steps=2)
    page.mouse.up()


def use_files_and_terminal(page, server, box):
    """Uses both views that hold a reply open."""
    open_console(page, server, f"{box.id}/files")
    expect(page.locator(".listing")).to_contain_text("entries")
    box.files.write("live", "text")
    page.locator(".row").filter(has_text="live").click()
    expect(page.locator(".pane pre")).to_have_text("text")
    page.get_by_role("link", name="Terminal").click()
    expect(page.locator(".terminal")).to_contain_text("$")
    page.keyboard.type("echo $((6*7))$(<live)\n")
    expect(page.locator(".terminal")).to_contain_text("42text")

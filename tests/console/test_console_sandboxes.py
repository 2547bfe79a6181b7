"""The list of sandboxes, and the pages that describe one."""

from playwright.sync_api import expect

from sandbank import Sandbox
from support.browser import press
from support.s3 import Gate, Prefix


def test_signing_in_and_the_life_of_a_sandbox(page, start_server):
    server = start_server()
    page.goto(server.url)
    for key in ["wrong", server.key]:
        page.get_by_label("API key").fill(key)
        press(page, "Sign in")
        expect(page.locator("main")).to_contain_text(
            "not accept" if key == "wrong" else "No sandboxes"
        )
    press(page, "New sandbox")
    for name in ["not a name", "first"]:
        page.get_by_label("Name").fill(name)
        press(page, "Create")
        expect(page.locator("body")).to_contain_text("name is 1 to" if " " in name else "Timeline")
    press(page, "Fork")
    press(page.get_by_role("dialog"), "Fork")
    expect(page.locator("h1")).to_contain_text("fork of first")
    page.get_by_role("link", name="← Sandboxes").click()
    row = page.get_by_role("row").filter(has_text="first")
    expect(row).to_contain_text("cores")
    press(row, "Pause")
    expect(row).to_contain_text("paused")
    press(row, "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(row).to_have_count(0)
    assert [(one.name, one.track) for one in Sandbox.list(**server.access)] == [(None, True)]
    assert page.context.cookies() == []
    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    press(page, "Sign out")
    assert page.evaluate("sessionStorage.length") == 0


def test_a_mount_shows_what_is_pending_and_why(page, visit, box, minio):
    gate = Gate(minio)
    box.mount("/mnt/data", Prefix(minio).mount(gate.url))
    fault = gate.fail("PUT", "report")
    box.files.write("/mnt/data/report", "text")
    visit("mounts")
    expect(page.locator(".pending li .bad")).to_contain_text("HTTP 500")
    fault.end()
    box.flush()
    expect(page.locator(".mount")).to_contain_text("up to date")
    box.unmount("/mnt/data")
    gate.close()

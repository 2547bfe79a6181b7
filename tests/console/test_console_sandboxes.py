"""The list of sandboxes, and the pages that describe one."""

import re
from types import SimpleNamespace

from playwright.sync_api import expect

from sandbank import Sandbox, Service
from support.browser import ATTACK, open_console, press
from support.data import sh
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
    expect(page.locator(".lines li .bad")).to_contain_text("HTTP 500")
    fault.end()
    box.flush()
    expect(page.locator(".section")).to_contain_text("up to date")
    box.unmount("/mnt/data")
    gate.close()


def test_a_deleted_sandbox_says_so(page, visit, server):
    with server.create() as doomed:
        visit("terminal", doomed)
        expect(page.locator(".terminal")).to_contain_text("$")
    expect(page.locator("h1 .badge")).to_have_text("deleted")
    expect(page.locator("main button, .terminal, [role=alert]")).to_have_count(0)


def test_errors_go_with_their_cause(page, start_server):
    server = start_server()
    box = server.create()
    open_console(page, server, f"{box.id}/terminal")
    expect(page.locator(".terminal")).to_contain_text("$")
    page.context.set_offline(True)
    page.keyboard.type("x")
    expect(page.locator(".toast")).to_contain_text("Input was lost")
    press(page, "Pause")
    expect(page.get_by_role("alert")).to_contain_text(["The server cannot be reached"] * 2)
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)

    page.get_by_role("link", name="Files").click()
    expect(page.locator(".listing")).to_contain_text("empty")
    server.stop()
    expect(page.get_by_role("alert")).to_have_count(2)
    start_server(data_dir=server.data_dir, key=server.key, port=server.port)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_what_could_not_be_loaded_comes_once_the_server_answers(page, visit, box):
    box.run("echo text | tee note", track=True)
    lost = re.compile(r"/(tail|patch)\b")
    page.route(lost, lambda route: route.abort())
    visit("timeline")
    expect(page.get_by_role("alert")).to_have_text(["The server cannot be reached"] * 2)
    page.unroute(lost)
    expect(page.locator(".output, .plus td")).to_have_text(["text", "+text"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_slow_server_and_the_failure_of_a_closed_dialog_are_told(page, server, box, proxy):
    open_console(page, SimpleNamespace(url=proxy.url, key=server.key), f"{box.id}/files")
    expect(page.locator(".listing")).to_contain_text("empty")
    page.evaluate("window.tenSeconds = 100")
    # A look that began before that still has its long limit.
    page.wait_for_event("request", lambda request: request.url.endswith(box.id))
    trap = proxy.hold(b"/metrics", reply_bytes=0)
    expect(page.get_by_role("status")).to_contain_text("slow to answer")
    page.evaluate("delete window.tenSeconds")
    trap.release()
    expect(page.get_by_role("status")).to_have_count(0)

    trap = proxy.hold(b"/fork", reply_bytes=0)
    press(page, "Fork")
    page.get_by_label("Name").fill("not a name")
    page.keyboard.press("Enter")
    press(page, "Cancel")
    trap.release()
    expect(page.locator(".toast")).to_contain_text("name is 1 to")


def test_services_show_their_state_and_output_and_restart(page, visit, server):
    script = f"echo '{ATTACK}' $((++n)); echo started >>starts; sleep 1000"
    with server.create(services={"worker": Service(script)}) as box:
        visit("services", box)
        card = page.locator(".section")
        expect(card.locator("h2, .badge, pre")).to_have_text(["worker", "ready", f"{ATTACK} 1"])
        press(card, "Restart")
        expect(card).to_contain_text("1 restart")
        expect(card.locator("pre")).to_have_text(f"{ATTACK} 1 {ATTACK} 1")
        assert box.files.read("starts") == "started\n" * 2


def test_disk_use_shows_for_a_sandbox_and_for_the_server(page, visit, box):
    sh(box, "head -c 30M /dev/urandom >data")
    visit("mounts")
    expect(page.locator(".facts")).to_contain_text("30 MiB on disk")
    box.stop()
    page.get_by_role("link", name="← Sandboxes").click()
    expect(page.get_by_role("row").filter(has_text=box.id)).to_contain_text("30 MiB")
    page.get_by_role("link", name="Disk use").click()
    expect(page.get_by_role("listitem").filter(has_text=box.id)).to_contain_text("30 MiB")
    expect(page.locator(".section").first).to_contain_text(re.compile(r"Images.*Free\d"))

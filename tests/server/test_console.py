"""The web console, in a real browser."""

import sys
import tarfile

import pytest
from playwright.sync_api import expect

from sandbank import Sandbox
from support import PATIENCE, wait_until
from support.browser import chromium
from support.cli import Cli
from support.data import names, sh
from support.s3 import Gate, Prefix

ATTACK = "<img src=x onerror=window.hacked=1>"
SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="9">'
SVG += "<script>top.hacked=1</script></svg>"

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """No script of it may fail, and it may ask no other host for anything."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        own = ("http://127.0.0.1:", "data:", "file:")
        page.on("request", lambda it: it.url.startswith(own) or faults.append(it.url))
        yield page
        assert faults == [] and page.evaluate("window.hacked") is None


@pytest.fixture
def visit(page, server, box):
    def visit(tab):
        page.goto(f"{server.url}/#key={server.key}")
        page.get_by_role("heading", name="Sandboxes").wait_for()
        page.goto(f"{server.url}/#/{box.id}/{tab}")

    return visit


def press(where, name):
    where.get_by_role("button", name=name, exact=True).click()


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
    expect(page.locator("h1")).to_contain_text("sb")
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


def test_the_timeline_shows_changes_and_takes_them_back(page, visit, box, server):
    box.files.write("notes", "one\ntwo\n")
    box.files.write("logo.svg", SVG.format(10))
    box.snapshot(name=ATTACK)
    visit("timeline")
    script = f"sed -i s/two/2/ notes; sed -i s/10/20/ logo.svg; echo '{ATTACK}' >'{ATTACK}'"
    page.get_by_label("Command").fill(script)
    page.keyboard.press("Enter")
    entry = page.locator("li.command").last
    expect(entry.locator(".minus td")).to_have_text(["-two"])
    expect(entry.locator(".plus td")).to_have_text([f"+{ATTACK}", "+2"])
    expect(entry.locator("figure img")).to_have_count(2)
    assert entry.locator("figure img").evaluate_all("all => all.map(it => it.naturalWidth)") == [
        10,
        20,
    ]

    press(entry.locator(".change").filter(has_text="notes"), "Undo")
    expect(page.locator("li.undo")).to_have_count(1)
    assert (box.files.read("notes"), len(names(box))) == ("one\ntwo\n", 3)
    box.files.write("later", "")
    press(entry, "Undo this step")
    expect(page.locator("li.undo")).to_have_count(2)
    assert names(box) == ["later", "logo.svg", "notes"]
    press(entry, "Restore to before")
    press(page.get_by_role("dialog"), "Restore")
    expect(page.locator("li.restore")).to_have_count(1)
    assert names(box) == ["logo.svg", "notes"]
    press(entry, "Fork from here")
    expect(page.locator("h1")).not_to_contain_text(box.id)
    with Sandbox.connect(page.url.rpartition("/")[2], **server.access) as fork:
        assert fork.files.read("notes") == "one\n2\n"


def test_the_browser_follows_previews_uploads_and_downloads(page, visit, box, tmp_path):
    visit("files")
    expect(page.locator(".listing")).to_contain_text("empty")
    sh(box, f"mkdir d; echo '{ATTACK}' >page.html; printf odd >$'a\\nb\\377'")
    expect(page.locator(".row .name")).to_have_text(["d", "a\\u000ab\\xff", "page.html"])
    for name, text in [("xff", "odd"), ("page.html", ATTACK)]:
        page.locator(".row").filter(has_text=name).click()
        expect(page.locator(".pane pre")).to_have_text(text)
    sh(box, "echo later >page.html; rm a*")
    expect(page.locator(".pane pre")).to_have_text("later")
    expect(page.locator(".row")).to_have_count(2)

    (tmp_path / "tree/sub").mkdir(parents=True)
    (tmp_path / "tree/sub/deep").write_text("deep")
    (tmp_path / "page.html").write_text("dropped")
    zone, devtools = page.locator(".listing").bounding_box(), page.context.new_cdp_session(page)
    files = [str(tmp_path / "tree"), str(tmp_path / "page.html")]
    drag = {"x": zone["x"] + 50, "y": zone["y"] + 150}
    drag["data"] = {"items": [], "files": files, "dragOperationsMask": 1}
    for step in ["dragEnter", "dragOver", "drop"]:
        devtools.send("Input.dispatchDragEvent", {"type": step, **drag})
    expect(page.get_by_role("dialog")).to_contain_text("page.html is already there")
    assert page.locator("progress").evaluate("it => [it.value, it.max]")[1] == 11
    press(page, "Replace")
    expect(page.locator(".toast")).to_contain_text("Uploaded 2 files")
    assert sh(box, "cat tree/sub/deep page.html") == "deepdropped"

    page.locator(".row").filter(has_text="tree").click()
    expect(page.locator(".row .name")).to_have_text(["sub"])
    with page.expect_download() as download:
        press(page, "Download folder")
    assert download.value.suggested_filename == "tree.tar.gz"
    with tarfile.open(download.value.path()) as tar:
        assert tar.extractfile("sub/deep").read() == b"deep"


def test_a_folder_of_50000_entries_has_only_a_screen_of_rows(page, visit, box):
    sh(box, "mkdir /dev/shm/many; cd /dev/shm/many; seq -w 50000 | xargs touch")
    visit("files?path=/dev/shm/many")
    expect(page.locator(".listing")).to_contain_text("50,000 entries")
    page.locator(".viewport").evaluate("it => it.scrollTop = it.scrollHeight")
    expect(page.locator(".row .name").last).to_have_text("50000")
    assert page.locator(".row").count() < 100
    page.get_by_label("Filter").fill("31415")
    expect(page.locator(".row .name")).to_have_text(["31415"])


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


def test_the_terminal_runs_a_shell_and_outlives_a_reload(page, visit):
    visit("terminal")
    screen = page.locator(".terminal")
    expect(screen).to_contain_text("$")
    page.keyboard.type(f"printf '\\e[31m%s\\e[0m\\n' é$((6*7)) '{ATTACK}'; sleep 1000\n")
    expect(screen.get_by_text("é42")).to_have_css("color", "rgb(240, 119, 108)")
    page.reload()
    expect(screen).to_contain_text("é42")
    page.keyboard.press("Control+c")
    page.keyboard.type("exit\n")
    expect(page.locator("main")).to_contain_text("The shell has ended")


def test_no_other_page_can_use_the_sign_in(page, visit, box, server, sbx):
    visit("files")
    box.start("python3 -m http.server 8000")
    other = page.context.new_page()
    wait_until(lambda: other.goto(box.url(8000)).ok, "the sandbox's server")
    attempt = """([url, options]) => fetch(url, options).then(it => it.type, () => "refused")"""
    api = f"{server.url}/api/v1/sandboxes"
    assert other.evaluate(attempt, [api, {"credentials": "include"}]) == "refused"
    blind = {"method": "POST", "mode": "no-cors", "credentials": "include"}
    other.evaluate(attempt, [f"{api}/{box.id}/stop", blind])
    assert box.info().state == "running" and other.evaluate("sessionStorage.length") == 0
    assert "frame-ancestors 'none'" in server.call("GET", "/").headers["content-security-policy"]

    # E2B's signed URLs show a sandbox's file at the console's own address.
    sbx.files.write("/tmp/steal.html", "<p>shown")
    page.goto(sbx.download_url("/tmp/steal.html"))
    assert page.url.startswith(server.url) and page.evaluate("origin") == "null"


def test_the_command_opens_the_console_signed_in(page, server, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text(
        f"#!{sys.executable}\nimport shutil, sys\nshutil.copy(sys.argv[1], 'p.html')"
    )
    browser.chmod(0o755)
    cli = Cli(server.env | {"BROWSER": str(browser)}, tmp_path)
    assert cli.text("ui", "--print") == f"{server.url}/#key={server.key}"
    with cli.start("ui") as process:
        wait_until(lambda: (tmp_path / "p.html").exists() and (tmp_path / "p.html").stat().st_size)
        page.goto((tmp_path / "p.html").as_uri())
        expect(page.get_by_role("button", name="New sandbox")).to_be_visible()
        process.terminate()
    assert server.key not in page.url

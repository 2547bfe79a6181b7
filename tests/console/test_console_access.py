"""Who can use the console, and by which ways."""

import sys

from playwright.sync_api import expect

from support import wait_until
from support.cli import Cli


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

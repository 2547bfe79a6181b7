"""Who can use the console, and by which ways."""

import contextlib
import re
import subprocess
import sys
import tarfile
from base64 import urlsafe_b64encode

import pytest
from playwright.sync_api import expect
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

from sandbank import Sandbox
from support import wait_until
from support.browser import open_console, press, use_files_and_terminal
from support.cli import Cli
from support.data import MIB, noise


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


def test_a_tenant_over_tls_sees_only_its_own_until_its_key_goes(page, start_server, tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-out certificate.pem -keyout key.pem"
    subprocess.run(["openssl", *request.split(), *files.split()], cwd=tmp_path, check=True)
    tls = f'[tls]\ncertificate = "{tmp_path}/certificate.pem"\nkey = "{tmp_path}/key.pem"'
    server = start_server(config=tls)
    local = {"url": f"unix://{server.data_dir}/sandbank.sock"}

    def call(method, path, body=None):
        headers = {"Authorization": f"Bearer {server.key}"}
        url = f"{server.url}/api/v1/{path}"
        return page.request.fetch(url, method=method, headers=headers, data=body).json()

    call("PUT", "tenants/ann", "{}")
    key = call("POST", "keys", {"tenant": "ann"})
    ann = server.with_key(key["key"])
    others = Sandbox.create(name="others", api_key=server.key, **local)
    box = Sandbox.create(name="mine", api_key=ann.key, **local)

    open_console(page, ann)
    expect(page.locator("tbody a")).to_have_text(["mine"])
    page.get_by_role("link", name="Disk use").click()
    expect(page.locator(".lines a")).to_have_text(["mine"])
    expect(page.locator("main")).not_to_contain_text("Images")
    page.goto(f"{server.url}/#/{others.id}/terminal")
    expect(page.get_by_role("alert")).to_contain_text(others.id)
    expect(page.locator(".terminal")).to_have_count(0)

    use_files_and_terminal(page, ann, box)
    page.get_by_role("link", name="Files").click()
    with page.expect_download() as download:
        press(page, "Download folder")
    with tarfile.open(download.value.path()) as tar:
        assert tar.getnames() == [".", "live"]

    with page.expect_websocket() as socket:
        page.get_by_role("link", name="Terminal").click()
    expect(page.locator(".terminal")).to_contain_text("42text")
    assert socket.value.url.startswith("wss:") and ann.key not in socket.value.url
    call("DELETE", f"keys/{key['id']}")
    expect(page.get_by_label("API key")).to_be_visible()


def test_a_websocket_carries_a_reply_only_for_its_key_and_only_as_it_is_read(server, box):
    def ask(path, key):
        offered = ["sandbank-reply", "key." + urlsafe_b64encode(key.encode()).decode().rstrip("=")]
        url = f"ws://127.0.0.1:{server.port}/api/v1/sandboxes/{box.id}/{path}"
        return connect(url, subprotocols=offered, proxy=None, max_size=None)

    with ask("files/content?path=data", "wrong") as socket:
        assert socket.recv() == "401" and b"unauthorized" in b"".join(socket)
    data = noise(20 * MIB)
    box.files.write("data", data)
    with ask("files/content?path=data", server.key) as socket:
        assert socket.recv() == "200"
        pieces = [socket.recv() for _ in range(4)]
        with pytest.raises(TimeoutError):
            socket.recv(timeout=0.2)
        socket.send("")
        for piece in socket:
            pieces.append(piece)
            with contextlib.suppress(ConnectionClosedOK):
                socket.send("")
        assert b"".join(pieces) == data and socket.close_code == 1000


def test_many_tabs_leave_the_browser_its_connections(page, server, box):
    tabs = [page, *(page.context.new_page() for _ in range(6))]
    for number, tab in enumerate(tabs):
        open_console(tab, server, f"{box.id}/{'terminal' if number % 4 == 0 else 'files'}")
        expect(tab.locator(".terminal, .listing")).to_contain_text(re.compile(r"\$|empty"))
    tabs[0].keyboard.type("touch seen\n")
    for tab in tabs[1:4] + tabs[5:]:
        expect(tab.locator(".row .name")).to_have_text(["seen"])

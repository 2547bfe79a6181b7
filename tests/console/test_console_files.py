"""The file browser, with its previews, uploads and downloads."""

import tarfile

from playwright.sync_api import expect

from support.browser import ATTACK, press
from support.data import sh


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

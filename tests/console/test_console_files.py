"""The file browser, with its previews, uploads and downloads."""

import re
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


def pick(page, label, paths):
    with page.expect_file_chooser() as chooser:
        press(page, label)
    chooser.value.set_files(paths)


def test_a_download_that_fails_says_why(page, visit, box):
    sh(box, "head -c 3M /dev/urandom >a; echo secret >z; sudo chown root z; sudo chmod 600 z")
    visit("files")
    page.locator(".row").last.click()
    press(page, "Download")
    expect(page.locator(".toast")).to_contain_text(re.compile("/workspace/z.*denied", re.I))
    press(page, "Download folder")
    expect(page.locator(".toast")).to_contain_text(
        re.compile(r"tar.gz failed.*\bz\b.*denied", re.I)
    )

    sh(box, "python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"plug\")'")
    with page.expect_download() as download:
        press(page, "Download as root")
    with tarfile.open(download.value.path()) as tar:
        assert tar.extractfile("z").read() == b"secret\n"
    expect(page.locator(".toast")).to_contain_text("lacks 1 entry: plug")


def test_a_folder_can_be_picked_and_its_files_skipped(page, visit, box, tmp_path):
    (tmp_path / "tree/sub").mkdir(parents=True)
    for name in ["a", "b", "c", "sub/d"]:
        (tmp_path / "tree" / name).write_text("new ")
    sh(box, "mkdir tree; cd tree; printf 'old ' | tee a b c")
    visit("files")
    pick(page, "Upload folder", tmp_path / "tree")
    page.get_by_role("checkbox").uncheck()
    first = page.locator("dialog p").inner_text()
    press(page, "Replace")
    expect(page.locator("dialog p").filter(has_not_text=first)).to_be_visible()
    press(page, "Skip")
    expect(page.locator(".toast:not(.upload)")).to_contain_text("Uploaded 2 files, skipped 2")
    assert sh(box, f"cat {first.split()[0]} tree/sub/d") == "new new "
    assert sh(box, "cat tree/[abc]").count("old") == 2


def test_a_large_file_that_is_there_already_is_asked_about(page, visit, box, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(300 * 2**20)
    box.files.write("large", "old")
    visit("files")
    pick(page, "Upload", tmp_path / "large")
    press(page, "Skip")
    expect(page.locator(".toast:not(.upload)")).to_contain_text("Uploaded 0 files, skipped 1")
    assert box.files.read("large") == "old"


def test_an_upload_is_seen_on_every_page_and_guards_against_a_reload(page, visit, box, tmp_path):
    (tmp_path / "report").write_text("text")
    sh(box, "mkdir -m 555 closed")
    visit("files?path=/workspace/closed")
    held, asked = [], []
    page.route("**/files/content?*", lambda route: held.append(route), times=1)

    def stay(dialog):
        asked.append(dialog.type)
        dialog.dismiss()

    page.on("dialog", stay)
    pick(page, "Upload", tmp_path / "report")
    page.get_by_role("link", name="Mounts").click()
    expect(page.locator(".upload")).to_contain_text("report")
    with page.expect_event("dialog"):
        page.evaluate("setTimeout(() => location.reload())")
    held[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("report failed.*denied", re.I))

    sh(box, "chmod 755 closed")
    page.go_back()
    pick(page, "Upload", tmp_path / "report")
    expect(page.locator(".toast")).to_have_text(["Uploaded 1 file×"])
    page.reload()
    page.remove_listener("dialog", stay)
    assert asked == ["beforeunload"] and box.files.read("closed/report") == "text"


def test_the_preview_follows_a_file_that_goes_and_comes_back(page, visit, box):
    sh(box, "mkdir d; echo first >d/note; chmod 0 d/note")
    visit("files?path=/workspace/d")
    page.locator(".row").click()
    pane = page.locator(".pane")
    expect(pane.get_by_role("alert")).to_be_visible()
    for script, text in [
        ("chmod 644 d/note", "first"),
        ("rm d/note", "note is no longer here"),
        ("echo second >d/note", "second"),
        ("mv d e", "note is no longer here"),
    ]:
        sh(box, script)
        expect(pane).to_contain_text(text)
    expect(page.get_by_role("alert")).to_contain_text("/workspace/d")
    expect(page.locator(".row")).to_have_count(0)
    sh(box, "mv e d")
    expect(pane).to_contain_text("second")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_file_that_is_being_written_can_be_clicked_and_read(page, visit, box):
    sh(box, "seq 200 >log")
    visit("files")
    page.locator(".row").hover()
    page.mouse.down()
    sh(box, "seq 1000 >>log")
    expect(page.locator(".row")).to_contain_text("KiB")
    page.mouse.up()
    text = page.locator(".pane pre")
    text.evaluate("it => it.scrollTop = 500")
    sh(box, r"printf 'last\342\200\256\r\n' >>log")
    expect(text).to_contain_text(re.compile(r"last\\u202e\n$"))
    assert text.evaluate("it => it.scrollTop") == 500


def test_on_a_phone_the_preview_comes_into_view(page, visit, box):
    page.set_viewport_size({"width": 375, "height": 667})
    box.files.write("note", "text")
    visit("files")
    page.locator(".row").click()
    expect(page.locator(".pane pre")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 375

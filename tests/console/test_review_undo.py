"""Taking work back in the console: undo, its conflicts, busy files, and restores."""

import pytest
from playwright.sync_api import expect

from support import wait_until
from support.browser import ATTACK, press
from support.data import is_running, names, sh
from support.review import change, choose, entry, opened, paths


@pytest.fixture
def box(server):
    with server.create(track=True) as box:
        yield box


def test_undoing_a_file_or_a_step_keeps_later_edits(page, visit, box):
    sh(box, "seq 20 >list")
    box.run("sed -i 1s/1/one/ list; touch other")
    sh(box, "sed -i 20s/20/twenty/ list")
    visit("timeline")
    first = entry(page, "sed -i 1s")
    press(change(first, "list"), "Undo")
    expect(entry(page, "Undid list of")).to_have_count(1)
    assert (sh(box, "sed -n '1p;$p' list"), names(box)) == ("1\ntwenty\n", ["list", "other"])
    press(first, "Undo this step")
    expect(first.locator(".badges")).to_contain_text("undone")
    assert (sh(box, "sed -n '1p;$p' list"), names(box)) == ("1\ntwenty\n", ["list"])
    press(page.locator(".toast").last, "Take back")
    expect(first.locator(".badges")).not_to_contain_text("undone")
    assert names(box) == ["list", "other"]


def test_a_conflict_is_shown_with_its_choices(page, visit, box):
    choices = {
        "ours": ("Keep ours", "3\n"),
        "theirs": ("Take theirs", "1\n"),
        "both": ("Keep both", "<<<<<<< ours\n3\n=======\n1\n>>>>>>> theirs\n"),
    }
    box.run("echo 1 | tee ours theirs both")
    for name in choices:
        box.run(f"echo 2 >{name}; touch {name}.extra")
    box.run("echo 3 | tee ours theirs both")
    visit("timeline")
    for name, (option, text) in choices.items():
        press(entry(page, f"echo 2 >{name}"), "Undo this step")
        expect(page.get_by_role("dialog").locator("li")).to_have_text([name])
        assert box.files.read(name) == "3\n" and f"{name}.extra" in names(box)
        choose(page, "Conflict in 1 path", option)
        expect(page.locator(".toast").last).to_contain_text(f"Conflicts settled: {name}")
        assert box.files.read(name) == text and f"{name}.extra" not in names(box)
        press(page.locator(".toast"), "Dismiss")
        expect(entry(page, f"Undid echo 2 >{name}")).to_have_count(1)


def test_busy_files_name_their_process_which_can_be_stopped(page, visit, box):
    box.run("echo rows >db")
    box.start("exec sleep 999 3<>db")
    wait_until(lambda: is_running(box, "sleep"))
    visit("timeline")
    press(entry(page, "echo rows"), "Undo this step")
    holder = page.get_by_role("dialog").locator("li")
    expect(holder).to_contain_text("(sleep 999) has /workspace/db open for reading and writing")
    with page.expect_response("**/undo") as again:
        choose(page, "Files are busy", "Try again")
    assert again.value.status == 409 and is_running(box, "sleep")
    choose(page, "Files are busy", "Stop the processes")
    expect(page.locator(".toast")).to_contain_text("Stopped: sleep 999")
    assert names(box) == [] and not is_running(box, "sleep")


def test_a_restore_says_what_it_would_discard_and_then_shows_its_files(page, visit, box):
    box.run("echo 1 >kept; echo 1 >edited")
    box.snapshot(name=ATTACK)
    box.run("echo 2 >edited; touch later{1..12}")
    visit("timeline")
    press(opened(entry(page, f"Snapshot {ATTACK}")), "Restore to here")
    dialog = page.get_by_role("dialog")
    expect(paths(dialog)).to_have_count(13)
    dialog.get_by_label("Filter paths").fill("ed")
    page.keyboard.press("Enter")
    expect(opened(change(dialog, "edited")).locator(".plus td")).to_have_text("+2")
    press(dialog, "Cancel")
    assert len(names(box)) == 14

    press(entry(page, "echo 2"), "Restore to before")
    press(dialog, "Restore")
    restore = entry(page, "Restored everything to")
    expect(paths(restore)).to_have_count(13)
    expect(opened(change(restore, "edited")).locator(".plus td")).to_have_text("+1")
    assert names(box) == ["edited", "kept"]

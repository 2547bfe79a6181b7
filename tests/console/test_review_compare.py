"""Views across steps: all changes since a point, one file's history, and the family of forks."""

import pytest
from playwright.sync_api import expect

from sandbank import Sandbox
from support import wait_until
from support.browser import press
from support.data import names
from support.review import change, choose, entry, opened, paths


@pytest.fixture
def box(server):
    with server.create(track=True) as box:
        yield box


def test_all_changes_since_a_chosen_point(page, visit, box):
    box.run("echo 1 >a")
    box.snapshot(name="good")
    box.run("echo 2 >a; touch b passing")
    box.run("echo 3 >a; rm passing; touch c")
    visit("changes")
    expect(page.locator(".change .kind")).to_have_text(["added"] * 3)
    page.get_by_label("Since").select_option(label="the snapshot good")
    expect(change(page.locator("main"), "a").locator("td")).to_have_text(["-1", "+3"])
    expect(paths(page)).to_have_text(["a", "b", "c"])
    press(change(page.locator("main"), "b"), "Restore")
    expect(paths(page.get_by_role("dialog"))).to_have_text(["b"])
    press(page.get_by_role("dialog"), "Restore")
    expect(paths(page)).to_have_text(["a", "c"])
    assert names(box) == ["a", "c"]

    page.get_by_role("link", name="Timeline").click()
    entry(page, "echo 3").get_by_role("link", name="Changes since").click()
    expect(page.get_by_label("Since").locator("option:checked")).to_contain_text("echo 3")
    expect(page.locator(".change > summary")).to_contain_text(["removedb"])


def test_a_files_own_history(page, visit, box):
    name = "a&b #1?.txt"
    box.files.write(name, "1\n")
    box.run("touch unrelated")
    box.run("sed -i s/1/2/ a*; touch beside")
    visit("timeline")
    change(entry(page, "sed"), name).get_by_role("link", name="History").click()
    expect(page.locator(".title")).to_have_text(["sed -i s/1/2/ a*; touch beside", f"Wrote {name}"])
    expect(page.locator(".plus td")).to_have_text(["+2", "+1"])
    expect(paths(page)).to_have_text([name, name])
    press(entry(page, "Wrote"), "Restore it to here")
    press(page.get_by_role("dialog"), "Restore")
    expect(page.locator(".plus td")).to_have_text(["+1", "+2", "+1"])
    assert (box.files.read(name), len(names(box))) == ("1\n", 3)

    visit("files")
    page.locator(".row").filter(has_text="unrelated").click()
    page.get_by_role("link", name="History").click()
    expect(page.locator(".title")).to_have_text(["touch unrelated"])


def test_a_fork_is_named_and_shows_its_origin(page, visit, box, server):
    box.run("echo 1 >a")
    box.run("echo 2 >a")
    visit("timeline")
    press(entry(page, "echo 1"), "Fork from here")
    page.get_by_label("Name").fill("from-one")
    press(page.get_by_role("dialog"), "Fork")
    expect(page.locator("h1")).to_contain_text(f"from-one running fork of {box.id}")
    expect(page.locator(".title")).to_have_text([f"Forked from {box.id}", "echo 1 >a"])
    with Sandbox.connect("from-one", **server.access) as fork:
        assert (fork.files.read("a"), fork.info().forked_from) == ("1\n", box.id)
        box.delete()
        page.reload()
        expect(page.locator("h1")).to_contain_text(f"fork of {box.id} (deleted)")
        page.get_by_role("link", name="Forks").click()
        expect(page.locator(".member .badge")).to_have_text(["deleted", "running"])


def test_the_family_of_forks_is_compared_and_merged(page, visit, box, server):
    box.run("seq 9 >list")
    with (
        server.create(name="stranger"),
        box.fork(name="left") as left,
        box.fork(name="right") as right,
        left.fork(name="below"),
    ):
        left.run("sed -i 1s/1/left/ list")
        right.run("sed -i 1s/1/right/ list")
        box.run("sed -i 9s/9/nine/ list")
        visit("forks")
        members = page.locator(".member > :first-child")
        expect(members).to_have_text([box.id, "left", "below", "right"])
        expect(page.locator(".family ul ul .member > :first-child")).to_have_text(["below"])
        press(page.locator(".member").filter(has_text="left"), "Compare")
        expect(page.locator(".comparison .plus td")).to_have_text(["+left", "+9"])

        for name in ["left", "right"]:
            press(page.locator(".member").filter(has_text=name), "Merge")
            expect(page.get_by_role("dialog").locator(".plus td")).to_have_text([f"+{name}"])
            press(page.get_by_role("dialog"), "Merge")
            expect(page.get_by_role("heading", name=f"Merge {name}")).to_have_count(0)
            wait_until(lambda: box.files.read("list").startswith("left"))
        choose(page, "Conflict", "Take theirs")
        expect(page.locator(".toast").last).to_contain_text("Conflicts settled: list")
        assert box.files.read("list").split() == ["right", *"2345678", "nine"]
        page.get_by_role("link", name="Timeline").click()
        expect(opened(entry(page, "Merged left")).locator(".plus td")).to_have_text(["+left"])


def test_a_merge_shows_what_it_brings_and_a_deleted_fork_splits_no_family(page, visit, box):
    with box.fork(name="middle") as middle:
        middle.run("echo early >a")
        below = middle.fork(name="lowest")
    with below:
        below.run("echo late >b")
        visit("forks")
        expect(page.locator(".member .badge")).to_have_text(["running", "deleted", "running"])
        dialog = page.get_by_role("dialog")
        press(page.locator(".member").filter(has_text="lowest"), "Merge")
        expect(dialog.locator(".plus td")).to_have_text(["+early", "+late"])
        press(dialog, "Merge")
        expect(page.locator(".toast").last).to_contain_text("Merged")

        below.run("echo last >c")
        press(page.locator(".member").filter(has_text="lowest"), "Merge")
        expect(dialog.locator(".plus td")).to_have_text(["+last"])


def test_a_file_of_the_image_has_an_old_side(page, visit, box):
    box.run("chmod 600 /etc/passwd", user="root")
    visit("changes")
    passwd = opened(change(page.locator("main"), "/etc/passwd"))
    expect(passwd).to_contain_text("Its mode changed from 644 to 600.")

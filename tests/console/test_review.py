"""The timeline: reviewing what was done, and taking it back."""

from playwright.sync_api import expect

from sandbank import Sandbox
from support.browser import ATTACK, SVG, press
from support.data import names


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

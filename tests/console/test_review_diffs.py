"""Lists of changes and diffs: all that happened, nothing else, and not too much at once."""

import pytest
from playwright.sync_api import expect

from support.browser import ATTACK, SVG, press
from support.data import names, sh
from support.review import change, opened, paths


@pytest.fixture
def box(server):
    with server.create(track=True) as box:
        yield box


@pytest.fixture
def step(page, visit, box):
    """`step(before, script)` gives the timeline's entry for `script`."""

    def step(before, script):
        sh(box, before)
        sh(box, script)
        visit("timeline")
        return page.locator("li.command").first

    return step


def test_noise_and_crowded_folders_are_folded_and_paths_are_filtered(page, step, box):
    script = "mkdir -p .git/objects a/vendor src; touch .git/objects/{1..600} a/vendor/{1..150}.c"
    entry = step("true", f"{script}; echo code >src/main.c")
    expect(paths(entry)).to_have_text(["src/main.c"])
    folds = entry.locator(".fold")
    expect(folds.locator("summary")).to_contain_text(["a/150 paths", ".git602 paths"])
    expect(paths(opened(folds.first))).to_have_count(100)
    press(entry, "Show more")
    expect(paths(folds.first)).to_have_count(150)
    entry.get_by_label("Filter paths").fill("OBJECTS/599")
    expect(paths(entry)).to_have_text([".git/objects/599"])
    press(opened(change(entry, ".git/objects/599")), "Show the file")
    expect(change(entry, ".git/objects/599")).to_contain_text("The file is empty.")
    entry.get_by_label("Filter paths").fill("")
    press(folds.first, "Undo")
    expect(page.locator("li.undo")).to_have_count(1)
    assert names(box) == [".git", "src"]


def test_a_folder_among_the_noise_offers_no_undo_that_would_take_source(step):
    caches = "{src,lib}/__pycache__"
    entry = step("mkdir src lib", f"mkdir {caches}; touch {caches}/{{1..15}}.pyc src/main.py")
    folders = opened(entry.locator(".fold").first).locator(".fold")
    expect(folders.locator("summary")).to_have_text(
        ["folderlib/15 pathsUndo", "foldersrc/15 paths"]
    )


def test_the_filter_finds_a_path_past_those_that_were_loaded(step):
    entry = step("mkdir many", "seq -f many/%g 5100 | xargs touch; touch zebra")
    expect(entry).to_contain_text("Only the first 5,000 paths are listed.")
    entry.get_by_label("Filter paths").fill("zebra")
    expect(paths(entry)).to_have_text(["zebra"])


def test_a_huge_diff_opens_only_when_asked_and_a_page_at_a_time(page, step):
    script = "seq 400000 >huge; seq 5000 >long; printf '%0300000d' 1 >wide; sed -i s/^7$/x/ edited"
    entry = step("seq 100000 >edited", script)
    expect(change(entry, "edited").locator(".plus td")).to_have_text(["+x"])
    expect(change(entry, "long")).to_contain_text("This diff is large: 5,000 lines.")
    expect(change(entry, "wide").locator("td")).to_contain_text("[…]")
    huge = change(entry, "huge")
    expect(huge).to_contain_text("This file is large: 2.6 MiB.")
    assert entry.locator("tr").count() < 20
    press(huge, "Show the diff")
    expect(huge.locator("tr")).to_have_count(1000)
    expect(huge).to_contain_text("Only the first 1.0 MiB of the diff")
    press(huge, "Show more")
    expect(huge.locator("tr")).to_have_count(2000)


def test_what_has_no_lines_is_said_in_words(step):
    before = r"""ln -s old link; ln -s old was-link; echo 1 | tee to-link to-folder touched private
    mkdir to-file folder; echo 1 >to-file/inner; printf '\0a' >binary"""
    script = r"""ln -sfn new link; rm -r was-link to-*; ln -s link to-link; ln -s link new-link
    mkdir to-folder; echo 2 | tee was-link to-file to-folder/inner;
    touch -d 2020-01-01 touched empty
    chmod 600 private; chmod 700 folder; printf '\0bc' >binary; mkfifo pipe"""
    entry = step(before, script)
    press(entry, "Open all")
    for path, words in {
        "link": "It was a symlink to old, and is now a symlink to new.",
        "new-link": "It is a symlink to link.",
        "was-link": "It was a symlink to old, and is now a file.",
        "to-link": "It was a file, and is now a symlink to link.",
        "to-folder/": "It was a file, and is now a folder.",
        "to-file": "It was a folder, and is now a file.",
        "private": "Its mode changed from 644 to 600.",
        "folder/": "Its mode changed from 755 to 700.",
        "touched": "Only its time changed.",
        "empty": "The file is empty.",
        "pipe": "It is a named pipe.",
        "binary": "A binary file of 2 B before, and 3 B after.",
    }.items():
        expect(change(entry, path).locator(".hint").first).to_have_text(words)
        assert change(entry, path).locator("tr").count() == 0
    assert "#" not in entry.locator(".changes").inner_text()
    press(change(entry, "to-link"), "Show the file")
    expect(change(entry, "to-link").locator("pre")).to_have_text("1")


def test_a_new_mode_and_changes_that_the_eye_misses_are_shown(step):
    before = r"""printf 'a\nb\n' | tee script ends mixed last marked spaced
    printf 'a\r\nb\r\n' >dos; printf 'caf\351\n' >latin"""
    script = r"""sed -i s/b/c/ script dos; chmod +x script; sed -i 's/$/\r/' ends
    printf 'a\r\nc\n' >mixed; printf 'a\nb' >last; printf '\357\273\277a\nb\n' >marked
    printf 'a \nb\n' >spaced; printf 'caf\350\n' >latin"""
    entry = step(before, script)
    for path, rows in {
        "script": ["-b", "+c"],
        "dos": ["-b", "+c"],
        "mixed": ["-a", "-b", "+aCRLF", "+c"],
        "last": ["-b", "+bno line break"],
        "marked": ["-a", r"+\ufeffa"],
        "latin": ["-café", "+cafè"],
        "spaced": ["-a", "+a"],
    }.items():
        expect(opened(change(entry, path)).locator(".minus td, .plus td")).to_have_text(rows)
    assert change(entry, "spaced").locator("mark").text_content() == " "
    expect(change(entry, "script")).to_contain_text("Its mode changed from 644 to 755.")
    ends = opened(change(entry, "ends"))
    expect(ends).to_contain_text("Only its line ends changed, from LF to CRLF.")
    press(ends, "Show the lines")
    expect(ends.locator(".plus .end")).to_have_text(["CRLF", "CRLF"])


def test_pictures_are_shown_side_by_side_and_text_stays_text(step, box):
    box.files.write("logo.svg", SVG.format(10))
    odd = r"echo odd >$'a\nb\377'"
    entry = step("true", f"sed -i s/10/20/ logo.svg; echo '{ATTACK}' >'{ATTACK}'; {odd}")
    expect(change(entry, r"a\u000ab\xff").locator("td")).to_have_text("+odd")
    expect(change(entry, ATTACK).locator("td")).to_have_text(f"+{ATTACK}")
    pictures = entry.locator("figure img")
    expect(pictures).to_have_count(2)
    assert pictures.evaluate_all("all => all.map(it => it.naturalWidth)") == [10, 20]

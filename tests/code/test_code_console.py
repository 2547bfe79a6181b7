"""A run of code in the console's timeline."""

from playwright.sync_api import expect

from support import PATIENCE
from support.browser import chromium, open_console
from support.review import entry, paths


def test_a_run_shows_its_language_its_code_and_its_files(server, box):
    box.run_code("open('made', 'w').close()", track=True)
    with chromium() as browser:
        page = browser.new_page()
        open_console(page, server, box.id)
        run = entry(page, "python open(")
        expect(paths(run)).to_have_text(["made"], timeout=PATIENCE * 1000)
        assert run.locator(".printed").count() == 0

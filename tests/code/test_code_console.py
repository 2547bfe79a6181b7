"""A run of code in the console's timeline."""

from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from support import PATIENCE, wait_until
from support.browser import chromium, open_console, press
from support.review import choose, entry, paths

SLEEP = "open({!r}, 'w').close(); import time; time.sleep(120)"


def test_a_run_shows_its_language_its_code_and_its_files_and_can_be_stopped(server, box):
    box.update(track=True)
    with ThreadPoolExecutor() as pool, chromium() as browser:
        page = browser.new_page()
        open_console(page, server, box.id)

        def press_stop(name, **options):
            run = pool.submit(box.run_code, SLEEP.format(name), **options)
            wait_until(lambda: box.files.exists(name), patience=2 * PATIENCE)
            step = entry(page, f"python open({name!r}")
            expect(paths(step).filter(has_text=name)).to_have_count(1)
            assert step.locator(".printed").count() == 0
            press(step, "Stop")
            return run

        assert press_stop("first").result(PATIENCE).error.name == "KeyboardInterrupt"
        other = box.contexts.create("python")
        run = press_stop("second", context=other)
        choose(page, "Which context?", other.id)
        assert run.result(PATIENCE).error.name == "KeyboardInterrupt"

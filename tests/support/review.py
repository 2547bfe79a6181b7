"""Finds things in the console's timeline, and in its lists of changes."""

import re


def entry(page, text):
    """The entry whose title starts with `text`."""
    title = page.locator(".title").filter(has_text=re.compile(f"^{re.escape(text)}"))
    return page.locator(".timeline > li").filter(has=title)


def change(where, path):
    name = where.page.locator("summary > code").get_by_text(path, exact=True)
    return where.locator(".change").filter(has=name)


def opened(part):
    """Opens an entry, a fold or a change, unless it is open."""
    summary = part.locator("summary").first
    if not summary.evaluate("it => it.parentElement.open"):
        summary.click(position={"x": 6, "y": 10})
    return part


def paths(where):
    return where.locator(".change > summary > code")


def choose(page, title, option):
    dialog = page.get_by_role("dialog").filter(has_text=title)
    dialog.get_by_label(option).check()
    dialog.get_by_role("button", name="Continue").click()

"""The terminal."""

from playwright.sync_api import expect

from support.browser import ATTACK


def test_the_terminal_runs_a_shell_and_outlives_a_reload(page, visit):
    visit("terminal")
    screen = page.locator(".terminal")
    expect(screen).to_contain_text("$")
    page.keyboard.type(f"printf '\\e[31m%s\\e[0m\\n' é$((6*7)) '{ATTACK}'; sleep 1000\n")
    expect(screen.get_by_text("é42")).to_have_css("color", "rgb(240, 119, 108)")
    page.reload()
    expect(screen).to_contain_text("é42")
    page.keyboard.press("Control+c")
    page.keyboard.type("exit\n")
    expect(page.locator("main")).to_contain_text("The shell has ended")

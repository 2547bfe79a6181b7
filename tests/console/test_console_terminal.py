"""The terminal."""

import json
import re

import pytest
from playwright.sync_api import expect

from support.browser import ATTACK, press, select_text

ASK = r"read -rsd{} -p $'\e[{}' answer; echo got-${{answer#*[}}"


@pytest.fixture
def screen(page, visit):
    visit("terminal")
    screen = page.locator(".terminal")
    expect(screen).to_contain_text("$")
    return screen


def run(page, line):
    page.keyboard.insert_text(line)
    page.keyboard.press("Enter")


def test_the_terminal_runs_a_shell_and_outlives_a_reload(page, screen):
    page.keyboard.type(f"printf '\\e[31m%s\\e[0m\\n' é$((6*7)) '{ATTACK}'; sleep 1000\n")
    expect(screen.get_by_text("é42")).to_have_css("color", "rgb(240, 119, 108)")
    page.reload()
    expect(screen).to_contain_text("é42")
    page.keyboard.press("Control+c")
    page.keyboard.type("exit\n")
    expect(page.locator("main")).to_contain_text("The shell has ended")


IS_LEFT_TO_TYPE = """(input, platform) => {
  Object.defineProperty(navigator, "platform", { value: platform, configurable: true });
  const options = { key: "@", altKey: true, bubbles: true, cancelable: true };
  const isLeft = input.dispatchEvent(new KeyboardEvent("keydown", options));
  delete navigator.platform;
  return isLeft;
}"""


def test_option_types_text_on_a_mac_and_alt_is_meta_elsewhere(screen):
    assert screen.locator("textarea").evaluate(IS_LEFT_TO_TYPE, "MacIntel")
    assert not screen.locator("textarea").evaluate(IS_LEFT_TO_TYPE, "Linux x86_64")


def test_top_stays_in_view_when_the_window_shrinks(page, screen):
    run(page, "seq 200; top -d 100")
    heading = page.locator(".screen").get_by_text("top - ")
    expect(heading).to_be_in_viewport()
    for width, height in [(700, 560), (1400, 900)]:
        rows = page.locator(".screen .terminal-row").count()
        page.set_viewport_size({"width": width, "height": height})
        expect(page.locator(".screen .terminal-row")).not_to_have_count(rows)
        expect(page.locator(".screen .terminal-row").first).to_contain_text("top - ")
        expect(heading).to_be_in_viewport(ratio=0.9)
        expect(page.locator(".screen").get_by_text("PID")).to_be_in_viewport()


def test_a_resize_keeps_earlier_lines(page, screen):
    # Both lines are drawn for the width of their time, as a progress bar or a shell's editor does.
    run(page, r"printf 'old%100s\r%s\n' end new; printf '%100s\e[98Ga\n' xyz; seq -f n%g 3")
    expect(screen).to_contain_text("n3")

    def lines():
        found = screen.text_content().split("\n")
        return found[found.index("n1") - 2 : found.index("n3") + 1]

    before = lines()
    assert before[:2] == ["new" + "end".rjust(100), "ayz".rjust(100)]
    sizes = set()
    for number, width in enumerate([500, 1280, 640]):
        rows = page.locator(".screen .terminal-row").count()
        page.set_viewport_size({"width": width, "height": 600 + 60 * number})
        expect(page.locator(".screen .terminal-row")).not_to_have_count(rows)
        run(page, f"echo size$(({number}))=$(tput cols).")
        expect(screen).to_contain_text(f"size{number}=")
        sizes.add(re.search(rf"size{number}=(\d+)", screen.text_content())[1])
        assert lines() == before
    page.reload()
    expect(screen).to_contain_text("size2=")
    assert lines() == before and len(sizes) == 3


def test_long_output_keeps_its_end_in_order(page, screen):
    run(page, "seq 30000; echo over$?")
    expect(screen.get_by_text("over0")).to_be_in_viewport()
    expect(screen).to_contain_text("\n".join(map(str, range(28001, 30001))) + "\nover0")
    expect(screen.get_by_text("over0")).to_be_in_viewport()


def test_of_a_flood_only_the_screen_and_the_last_rows_are_painted(page, visit):
    visit("mounts")
    painted = page.evaluate("""async () => {
      const { terminalScreen } = await import("./console/screen.js");
      const { view, show } = terminalScreen(document.createElement("textarea"));
      document.querySelector("main").append(view);
      const rows = (count, text) => Array(count).fill([{ text, width: 1 }]);
      for (const text of "abc") {
        const [scrolled, wrapped] = [rows(500, text), []];
        show({ scrolled, rows: rows(2, text), wrapped, replaces_scrolled: true });
      }
      return [...view.querySelectorAll(".terminal-row")].map((row) => row.textContent);
    }""")
    assert painted == ["c\n"] * 2
    expect(page.locator(".terminal-row")).to_have_text(["c"] * 502)


def test_copying_pasting_and_typing_after_a_selection(page, screen):
    run(page, "echo word$((6*7)); printf 'x%.0s' {1..300}; echo y")
    expect(screen).to_contain_text("xy")
    select_text(page, screen.get_by_text("word42"))
    page.keyboard.press("Control+Shift+C")
    assert page.evaluate("navigator.clipboard.readText()") == "word42"
    page.keyboard.type("echo pasted-")
    page.keyboard.press("Control+Shift+V")
    page.keyboard.press("Enter")
    expect(screen).to_contain_text("pasted-word42\npasted-word42")

    wrapped = screen.get_by_text(re.compile("^x+y?$"))
    select_text(page, wrapped.first, wrapped.last)
    page.keyboard.press("Control+Shift+C")
    assert page.evaluate("navigator.clipboard.readText()") == "x" * 300 + "y"


def test_queries_are_answered_once(page, screen, box):
    run(page, r"printf '\e[9;5H'; " + ASK.format("R", "6n") + "; " + ASK.format("c", "c"))
    expect(screen).to_contain_text("got-9;5 got-?6")
    page.reload()
    expect(screen).to_contain_text("got-9;5")

    # One that is asked while another page is shown gets its answer later.
    run(page, "mkfifo go; echo waiting$?; cat go; " + ASK.format("n", "5n") + "; cat >rest")
    expect(screen).to_contain_text("waiting0")
    page.get_by_role("link", name="Mounts").click()
    box.run(": >go")
    page.go_back()
    expect(screen).to_contain_text("got-0")
    page.reload()
    expect(screen).to_contain_text("got-0")
    page.keyboard.type("only\n")
    page.keyboard.press("Control+d")
    run(page, "echo ended$?")
    expect(screen).to_contain_text("ended0")
    assert box.files.read("rest") == "only\n"


def test_new_shell_outlasts_a_key_and_takes_the_focus(page, screen):
    page.keyboard.type("exit\n")
    button = page.get_by_role("button", name="New shell")
    expect(button).to_be_visible()
    page.keyboard.type("stray\n")
    page.set_viewport_size({"width": 900, "height": 600})
    press(page, "New shell")
    expect(screen).not_to_contain_text("exit")
    page.keyboard.type("echo $((6*7))\n")
    expect(screen).to_contain_text("42")
    expect(screen).not_to_contain_text("stray")
    expect(page.locator("[role=alert], .more")).to_have_count(0)


def test_a_paused_sandbox_gets_its_shell_once_it_resumes(page, visit, box):
    box.pause()
    visit("terminal")
    expect(page.get_by_role("alert")).to_contain_text("paused")
    press(page, "Resume")
    expect(page.locator(".terminal")).to_contain_text("$")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_screen_that_is_only_watched_has_the_size_asked_for_and_answers_nothing(server, box):
    command = box.start(r"printf 'abcdef\e[6n'", pty=True)
    command.wait()
    path = f"/api/v1/sandboxes/{box.id}/commands/{command.id}/screen"
    screen = json.loads(server.call("GET", f"{path}?columns=4&rows=2").body.splitlines()[-2])[
        "screen"
    ]
    assert [row[0]["text"] for row in screen["rows"]] == ["abcd", "ef"]
    assert (screen["wrapped"], screen["answers"]) == ([0], "")
    assert server.call("GET", f"{path}?columns=1001").status == 400


def test_on_a_phone_typing_brings_the_last_row_into_view(page, screen):
    page.set_viewport_size({"width": 375, "height": 667})
    run(page, "seq 100; echo over$?")
    expect(screen.get_by_text("over0")).to_be_in_viewport()

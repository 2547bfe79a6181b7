"""The timeline: every change belongs to an entry, and each entry says what it was."""

import contextlib
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from sandbank import Network, Sandbox, Volume
from support import Proxy, wait_until
from support.browser import ATTACK, open_console, press
from support.cli import Cli
from support.data import is_running, names, sh
from support.internet import Internet
from support.review import change, entry, opened, paths


@pytest.fixture
def box(server):
    with server.create(track=True) as box:
        yield box


def run(page, script):
    page.get_by_label("Command").fill(script)
    page.keyboard.press("Enter")


def test_a_copy_and_plain_commands_each_show_their_files(page, visit, server, tmp_path):
    (tmp_path / "app.py").write_text("print(1)\n")
    cli = Cli(server.env, tmp_path)
    with Sandbox.connect(cli.text("create"), **server.access) as box:
        cli("cp", ".", f"{box.id}:/workspace")
        cli("exec", box.id, "--", "sed", "-i", "s/1/2/", "app.py")
        cli("exec", box.id, "--", "touch", "a b", "it's", "$HOME's")
        visit("timeline", box)
        run(page, "ls")
        expect(entry(page, "ls").locator(".output")).to_contain_text("app.py")
        expect(entry(page, "ls")).to_contain_text("No file changed.")
        expect(paths(page.locator("li.file"))).to_have_text(["app.py"])
        expect(entry(page, "sed -i s/1/2/ app.py").locator(".plus td")).to_have_text("+print(2)")
        touch = entry(page, """touch 'a b' "it's" '$HOME'\\''s'""")
        expect(paths(touch)).to_have_text(["$HOME's", "a b", "it's"])
        expect(page.locator("li.untracked")).to_have_count(0)


def test_changes_that_no_command_owns_have_entries_too(page, visit, server):
    with server.create(track=False) as box:
        sh(box, "echo 1 >early")
        visit("timeline", box)
        expect(paths(opened(entry(page, "Untracked changes up to now")))).to_have_text(["early"])
        run(page, "ls")
        expect(paths(entry(page, "Changes that were not tracked"))).to_have_text(["early"])
        box.files.write("late", "")
        press(page, "Turn on tracking")
        expect(page.locator(".notice")).to_have_count(0)
        sh(box, "touch tracked")
        expect(change(page.locator(".timeline"), "late")).to_have_count(1)


def test_files_from_before_tracking_have_an_entry_before_any_step(page, visit, box, server):
    visit("timeline")
    expect(page.locator("main")).to_contain_text("Nothing has happened yet")
    with server.create(track=False) as other:
        other.files.write("early", "")
        other.update(track=True)
        visit("timeline", other)
        expect(paths(entry(page, "Changes that were not tracked"))).to_have_text(["early"])


def test_a_leftover_process_has_an_entry_which_a_stopped_sandbox_still_shows(page, visit, box):
    box.run("(sleep 1; echo 1 >stray) &>/dev/null &")
    wait_until(lambda: "stray" in names(box))
    box.stop()
    for tab in ["timeline", "changes"]:
        visit(tab)
        expect(page.locator(".plus td")).to_have_text(["+1"])
    assert box.info().state == "stopped"


def test_mounts_that_are_not_covered_are_named(page, visit, server):
    volume = Volume.create("reviewed", **server.access)
    with server.create(track=True, volumes={"/data": volume}) as box:
        sh(box, "touch /data/unseen seen")
        for tab in ["timeline", "changes"]:
            visit(tab, box)
            expect(paths(page)).to_have_text(["seen"])
            expect(page.locator("main")).to_contain_text("Mounts not covered: /data")
    volume.delete()


def test_a_running_command_shows_its_output_and_changes_and_can_be_stopped(page, visit, box):
    visit("timeline")
    run(
        page,
        f"mkfifo /dev/shm/go; echo '{ATTACK}'; read </dev/shm/go; ls -d / | tee made; sleep 999",
    )
    running = entry(page, "mkfifo")
    expect(running.locator(".output")).to_have_text(ATTACK)
    sh(box, "echo >/dev/shm/go")
    expect(running.locator(".output")).to_have_text(f"{ATTACK}\n/")
    expect(running.locator(".plus td")).to_have_text("+/")
    press(running, "Stop")
    expect(running.locator(".badges")).to_contain_text("killed")
    assert not is_running(box, "sleep")


def test_a_command_that_keeps_making_files_leaves_the_reader_alone(page, visit, box):
    command = box.start("while read name text; do echo $text | tee $name; done", stdin=True)
    command.send("a first\n")
    visit("timeline")
    running = entry(page, "while")
    expect(running.locator(".plus td")).to_have_text(["+first"])
    stop = running.get_by_role("button", name="Stop").element_handle()
    place = stop.bounding_box()["y"]
    command.send("b second\n")
    expect(running.locator(".plus td")).to_have_text(["+first", "+second"])

    change(running, "a").locator("summary").focus()
    command.send("a third\nc fourth\n")
    expect(running.locator(".badges")).to_contain_text("3 changes")
    expect(running.locator(".output")).to_contain_text("fourth")
    expect(running.locator(".plus td")).to_have_text(["+first", "+second"])
    press(running, "Refresh")
    expect(running.locator(".plus td")).to_have_text(["+third", "+second", "+fourth"])
    page.evaluate("scrollTo(0, 0)")
    assert stop.bounding_box()["y"] == place


def test_a_running_command_shows_its_changes_in_an_untracked_sandbox_too(page, visit, server):
    with server.create(track=False) as box:
        box.start("touch made; sleep 999", track=True)
        wait_until(lambda: "made" in names(box))
        visit("timeline", box)
        expect(paths(entry(page, "touch"))).to_have_text(["made"])


def test_control_characters_in_output_and_names_are_spelled_out(page, visit, box):
    box.run(r"printf '1%%\b\b99%%\a \0ab \342\200\256x\n'; touch ' a  b' $'tag\363\240\201\201'")
    visit("timeline")
    expect(page.locator(".output")).to_have_text(r"99% \u0000ab \u202ex")
    expect(paths(page)).to_have_count(2)
    assert paths(page).all_inner_texts() == [" a  b", r"tag\u{e0041}"]


def test_long_output_keeps_its_end(page, visit, box):
    visit("timeline")
    run(page, r"seq 900000; printf '1%%\r\033[32m100%%\033[0m\n'; echo the end >&2")
    expect(page.locator("li.command .badges")).to_contain_text("exit 0")
    output = page.locator(".output")
    expect(output).to_contain_text("the end")
    assert {"900000", "100%"} < set(output.text_content().split("\n")[-2000:])
    assert output.evaluate("it => it.scrollHeight - it.scrollTop - it.clientHeight") < 4
    expect(page.locator(".printed")).to_contain_text("Only the end of its output is shown.")


def test_three_pasted_lines_run_as_three(page, visit, box):
    visit("timeline")
    page.get_by_label("Command").focus()
    page.evaluate(
        "text => navigator.clipboard.writeText(text)", "echo 1 >a\r\necho 2 >b\r\necho 3 >c\r\n"
    )
    page.keyboard.press("Control+v")
    expect(page.get_by_label("Command")).not_to_be_empty()
    page.keyboard.press("Enter")
    expect(paths(page)).to_have_text(["a", "b", "c"])
    assert sh(box, "cat a b c") == "1\n2\n3\n"
    assert page.locator("li.command .title").inner_text() == "echo 1 >a\necho 2 >b\necho 3 >c"


def test_a_terminal_is_called_a_terminal(page, visit, box):
    visit("terminal")
    expect(page.locator(".terminal").first).to_contain_text("$")
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator("li.command .title")).to_have_text("Terminal")


def test_a_long_log_is_read_a_page_at_a_time(page, server):
    with server.create(track=False) as box, contextlib.closing(Proxy(server)) as proxy:
        box.start("sleep 999")
        for number in range(70):
            box.run(f"true {number}")
        open_console(page, SimpleNamespace(url=proxy.url, key=server.key), box.id)
        expect(page.locator("li.command")).to_have_count(50)
        press(page, "Show older")
        expect(page.locator("li.command")).to_have_count(71)
        press(entry(page, "sleep"), "Stop")
        expect(entry(page, "sleep")).to_contain_text("killed")
        box.run("true newest")
        expect(page.locator("li.command")).to_have_count(72)
        assert proxy.count(b"/log?") == proxy.count(b"/log?limit=51&max_changes=0")


def test_an_entry_and_the_network_page_name_the_hosts(page, start_server, tmp_path):
    with contextlib.ExitStack() as cleanup:
        server = Internet(tmp_path, cleanup).start_sandbank(start_server)
        cleanup.callback(server.stop)
        proxy = cleanup.enter_context(contextlib.closing(Proxy(server)))
        box = server.create(track=True, network=Network(allow=["pypi.test"]))
        box.run("curl -sk --max-time 20 https://pypi.test/ https://npm.test/")
        open_console(page, SimpleNamespace(url=proxy.url, key=server.key), box.id)
        curl = entry(page, "curl")
        expect(curl.locator(".badge")).to_contain_text(["1 host", "1 refused"])
        hosts = opened(curl).locator(".hosts")
        expect(hosts).to_have_text(["Contacted: pypi.test", "Refused: npm.test"])

        page.get_by_role("link", name="Network").click()
        contacted, refused, rules = (page.locator(".section").nth(index) for index in range(3))
        expect(contacted.locator("code")).to_have_text(["pypi.test"])
        expect(refused.locator("code")).to_have_text(["npm.test"])
        expect(refused).to_contain_text("allow list")
        expect(rules).to_contain_text("Allowed: pypi.test")

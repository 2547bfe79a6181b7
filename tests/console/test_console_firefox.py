"""The main path, in Firefox."""

from sandbank import Sandbox
from support.firefox import CONTROL, ENTER, SHIFT, firefox


def test_the_main_path(start_server, tmp_path):
    with firefox(tmp_path) as tab:
        server = start_server()
        tab.goto(server.url)
        tab.click("input[name=key]")
        tab.type(*server.key, ENTER)
        tab.click("button", "New sandbox")
        tab.click("input[name=name]")
        tab.type(*"first", ENTER)

        tab.click("[aria-label=Command]")
        tab.type(*"echo one >notes", ENTER)
        tab.find("li.command:not(:has(.running)) .plus", "+one")
        tab.click("li.command button", "Undo this step")
        tab.find("li.undo")
        assert not Sandbox.connect("first", **server.access).files.exists("notes")

        tab.click(".tabs a", "Files")
        tab.find(".listing", "empty")
        (tmp_path / "sent").write_text("uploaded")
        tab.pick("input[type=file][multiple]", tmp_path / "sent")
        tab.click(".row", "sent")
        tab.find(".pane pre", "uploaded")

        tab.click(".tabs a", "Terminal")
        tab.find(".terminal", "$")
        tab.type(*"echo word$((6*7))", ENTER)
        tab.click(".terminal span", "word42", times=2)
        tab.type(CONTROL + SHIFT + "C", *"echo pasted-", CONTROL + SHIFT + "V", ENTER)
        tab.find(".terminal", "pasted-word42\npasted-word42")

        tab.click("button", "Delete")
        tab.click("dialog button", "Delete")
        tab.find("main", "No sandboxes")
        assert tab.faults == []

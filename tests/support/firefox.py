"""Debian's Firefox, driven by WebDriver BiDi. Playwright needs a newer or a patched one."""

import contextlib
import json
import os
import shutil
import subprocess

from websockets.sync.client import connect

from support.internet import Namespaces
from support.waiting import PATIENCE, wait_until

PORT = 9222
ENTER, SHIFT, CONTROL = "\ue007", "\ue008", "\ue009"
PREFERENCES = {
    "app.update.disabledForTesting": True,
    "app.normandy.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "extensions.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
}
FIND = """(css, text) => [...document.querySelectorAll(css)]
    .find((it) => !it.disabled && it.textContent.includes(text))"""


class Tab:
    """`faults` are the errors that its scripts have thrown."""

    def __init__(self, socket):
        self.socket, self.faults = socket, []
        self.call("session.new", capabilities={})
        self.call("session.subscribe", events=["log.entryAdded"])
        self.context = self.call("browsingContext.create", type="tab")["context"]

    def call(self, method, **params):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (reply := json.loads(self.socket.recv(2 * PATIENCE)))["type"] == "event":
            if reply["params"]["type"] == "javascript":
                self.faults.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def goto(self, url):
        self.call("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def find(self, css, text=""):
        """Waits for an element that holds the text."""
        script = {"expression": f"({FIND})(...{json.dumps([css, text])})", "awaitPromise": False}

        def look():
            found = self.call("script.evaluate", target={"context": self.context}, **script)
            return found["result"].get("sharedId")

        return {"sharedId": wait_until(look, f"{css} with {text!r}")}

    def act(self, kind, actions):
        sources = [{"type": kind, "id": kind, "actions": actions}]
        self.call("input.performActions", context=self.context, actions=sources)

    def click(self, css, text="", times=1):
        origin = {"type": "element", "element": self.find(css, text)}
        clicks = [{"type": step, "button": 0} for step in ["pointerDown", "pointerUp"]] * times
        self.act("pointer", [{"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *clicks])

    def type(self, *chords):
        """The keys of each chord are held down together."""
        steps = [(step, key) for keys in chords for step in ["keyDown", "keyUp"] for key in keys]
        self.act("key", [{"type": step, "value": key} for step, key in steps])

    def pick(self, css, path):
        self.call("input.setFiles", context=self.context, element=self.find(css), files=[str(path)])


@contextlib.contextmanager
def firefox(profile):
    """It has a network with only loopback, so start its server meanwhile."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "the tests of the console need Firefox"
    lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", f"--remote-debugging-port={PORT}", "--profile", profile]
    with contextlib.closing(Namespaces()) as own, own.visiting():
        process = subprocess.Popen(command, env=os.environ | {"HOME": str(profile)})
        try:
            wait_until((profile / "WebDriverBiDiServer.json").exists, "Firefox", 2 * PATIENCE)
            with connect(f"ws://127.0.0.1:{PORT}/session", proxy=None) as socket:
                yield Tab(socket)
        finally:
            process.terminate()
            process.wait()

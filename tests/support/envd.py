"""Plain requests to a sandbox's envd, for what none of E2B's SDKs sends."""

import base64
import contextlib
import http.client
import json
import struct
from urllib.parse import urlencode

from support.waiting import PATIENCE


def frame(message, flags=0):
    payload = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(payload)) + payload


def form(*parts):
    """The body and headers of a form whose parts are (disposition's parameters, content)."""
    heads = (f"--cut\r\nContent-Disposition: form-data; {named}\r\n\r\n" for named, _ in parts)
    body = b"".join(
        head.encode() + part[1] + b"\r\n" for head, part in zip(heads, parts, strict=True)
    )
    return body + b"--cut--\r\n", {"Content-Type": "multipart/form-data; boundary=cut"}


def out(sbx, script, **options):
    return sbx.commands.run(script, **options).stdout


def native(e2b, sbx):
    """The same sandbox, through Sandbank's own door."""
    from sandbank import Sandbox

    return Sandbox.connect(sbx.sandbox_id, **e2b.server.access)


class Envd:
    def __init__(self, e2b, sbx):
        self.e2b = e2b
        self.headers = {"E2b-Sandbox-Id": sbx.sandbox_id, "X-Access-Token": sbx._envd_access_token}

    def request(self, method, path, /, body=None, headers=None, **query):
        path += f"?{urlencode(query)}" if query else ""
        return self.e2b.request(method, path, body, self.headers | (headers or {}))

    def get(self, path, headers=None, **query):
        return self.request("GET", "/files", None, headers, path=path, **query)

    def put(self, path, content, headers=None, **query):
        headers = {"Content-Type": "application/octet-stream", **(headers or {})}
        return self.request("POST", "/files", content, headers, path=path, **query)

    def call(self, method, headers=None, **message):
        """The status and the JSON of a unary call."""
        headers = {"Content-Type": "application/json", **(headers or {})}
        reply = self.request("POST", route(method), json.dumps(message), headers)
        return reply.status, reply.json()

    def connection(self):
        port = self.e2b.server.port
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE))

    def stream(self, method, body, headers=None):
        """Yields a streamed reply's messages; the last is the one that ends it."""
        headers = {**self.headers, "Content-Type": "application/connect+json", **(headers or {})}
        with self.connection() as connection:
            connection.request("POST", route(method), body, headers)
            reply = connection.getresponse()
            assert reply.status == 200, reply.read()
            flags = 0
            while not flags:
                flags, length = struct.unpack(">BI", reply.read(5))
                yield json.loads(reply.read(length))
            assert (flags, reply.read()) == (2, b"")

    def start(self, *argv, headers=None, cwd=None, **options):
        process = {"cmd": argv[0], "args": argv[1:], "cwd": cwd}
        return self.stream("Start", frame({"process": process, **options}), headers)


def route(method):
    processes = [
        "Start",
        "Connect",
        "List",
        "SendInput",
        "StreamInput",
        "CloseStdin",
        "SendSignal",
        "Update",
    ]
    return f"/{'process.Process' if method in processes else 'filesystem.Filesystem'}/{method}"


def printed(messages, output="stdout"):
    chunks = (message.get("event", {}).get("data", {}).get(output, "") for message in messages)
    return b"".join(map(base64.b64decode, chunks))

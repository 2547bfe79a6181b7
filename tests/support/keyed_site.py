"""An HTTPS site that wants a key, and notes each request. It runs until standard input ends.

Its arguments are a folder, a certificate and its private key. It serves the folder's `www`, takes
the key in its file `key`, and adds to its file `seen`.
"""

import base64
import functools
import http.server
import json
import ssl
import sys
import threading
from pathlib import Path

FOLDER = Path(sys.argv[1])
first_word_arrived = threading.Semaphore(0)


class Site(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def admits(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        with (FOLDER / "seen").open("a") as seen:
            print(json.dumps(headers), file=seen)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme == "Basic":
            given = base64.b64decode(given).decode().partition(":")[2]
        if self.path.startswith("/echo"):
            self.reply(200, json.dumps(headers).encode())
        elif self.path == "/got-the-first-word":
            first_word_arrived.release()
            self.reply(200)
        elif given != (FOLDER / "key").read_text():
            self.reply(401)
        else:
            return True
        return False

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("WWW-Authenticate", 'Basic realm="site"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.admits():
            super().do_GET()

    def do_POST(self):
        """A chat completion, which goes on only once its client has had the first word."""
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.admits():
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.say("Your key is ")
        if first_word_arrived.acquire(timeout=30):
            self.say((FOLDER / "key").read_text())
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def say(self, text):
        choice = {"index": 0, "delta": {"content": text}}
        self.event(json.dumps({"object": "chat.completion.chunk", "choices": [choice]}))

    def event(self, data):
        text = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(text), text))

    def log_message(self, *_):
        pass


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(*sys.argv[2:])
site = functools.partial(Site, directory=FOLDER / "www")
server = http.server.ThreadingHTTPServer(("", 9443), site)
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()

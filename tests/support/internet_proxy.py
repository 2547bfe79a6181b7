"""The outbound proxy of `internet.py`. It runs until standard input ends.

It asks for a password, logs each request line, and knows one name that the name server does not.
"""

import base64
import contextlib
import http.client
import http.server
import json
import socket
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

FOLDER, NAME, ADDRESS = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
CREDENTIALS = "Basic " + base64.b64encode(b"me:p@ss").decode()


def resolve(host):
    zone = json.loads((FOLDER / "zone.json").read_text()) | {NAME: ADDRESS}
    return zone.get(host) or socket.inet_ntoa(socket.inet_aton(host))


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reach(self, url):
        """A connection to the site, or None once the client has been told why not."""
        with (FOLDER / "proxied").open("a") as log:
            print(self.command, self.path, file=log)
        if self.headers["Proxy-Authorization"] != CREDENTIALS:
            return self.send_error(407)
        try:
            return socket.create_connection((resolve(url.hostname), url.port or 80))
        except OSError:
            return self.send_error(502)

    def do_CONNECT(self):
        self.close_connection = True
        if site := self.reach(urlsplit(f"//{self.path}")):
            with site:
                self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
                threading.Thread(target=pump, args=(self.connection, site), daemon=True).start()
                pump(site, self.connection)

    def do_GET(self):
        url = urlsplit(self.path)
        with contextlib.closing(http.client.HTTPConnection(url.netloc)) as site:
            site.sock = self.reach(url)
            if site.sock:
                site.request("GET", url.path)
                body = site.getresponse().read()
                self.wfile.write(
                    b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body
                )

    def log_message(self, *_):
        pass


server = http.server.ThreadingHTTPServer(("", 3128), Proxy)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()

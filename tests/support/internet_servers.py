"""The servers of `internet.py`. They run until standard input ends."""

import contextlib
import functools
import hashlib
import http.server
import json
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from pathlib import Path

FOLDER, NAME_SERVER = Path(sys.argv[1]), sys.argv[2]
A, TXT = 1, 16


def resolve(query, room):
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode())
        at += 1 + length
    name, kind = ".".join(labels), int.from_bytes(query[at + 1 : at + 3], "big")
    with (FOLDER / "asked").open("a") as log:
        print(name, file=log)
    address = json.loads((FOLDER / "zone.json").read_text()).get(name)
    values = []
    if address and kind == A:
        values = [socket.inet_aton(address)]
    elif address and kind == TXT:
        values = [bytes([200]) + letter * 200 for letter in [b"a", b"b", b"c", b"d"]]
    records = [struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(value)) + value for value in values]
    flags = 0x8180 if address else 0x8183
    if sum(map(len, records)) > room:
        flags, records = flags | 0x0200, []
    head = query[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0)
    return head + query[12 : at + 5] + b"".join(records)


class NamesOverUdp(socketserver.BaseRequestHandler):
    def handle(self):
        query, server = self.request
        server.sendto(resolve(query, 400), self.client_address)


class NamesOverTcp(socketserver.StreamRequestHandler):
    def handle(self):
        reply = resolve(self.rfile.read(int.from_bytes(self.rfile.read(2), "big")), 60_000)
        self.wfile.write(len(reply).to_bytes(2, "big") + reply)


class Files(http.server.SimpleHTTPRequestHandler):
    """Below `/smart` it speaks git's own protocol, which a shallow clone needs."""

    def do_GET(self):
        if self.path.startswith("/smart/"):
            return self.do_POST()
        return super().do_GET()

    def do_POST(self):
        path, _, query = self.path.partition("?")
        request = {
            "GIT_PROJECT_ROOT": self.directory,
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = subprocess.check_output(["git", "http-backend"], env=request, input=body)
        head, _, content = reply.partition(b"\r\n\r\n")
        length = b"Content-Length: %d" % len(content)
        self.wfile.write(b"\r\n".join([b"HTTP/1.0 200 OK", head, length, b"", content]))

    def log_message(self, *_):
        pass


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while data := self.request.recv(1 << 16):
                self.request.sendall(data)


class Banner(Echo):
    """Speaks first, as the servers of ssh, mail and MySQL do."""

    def handle(self):
        with contextlib.suppress(ConnectionError):
            self.request.sendall(b"welcome\n")
        super().handle()


class Digest(socketserver.StreamRequestHandler):
    """Answers only once the client has finished sending."""

    def handle(self):
        self.wfile.write(hashlib.sha256(self.rfile.read()).hexdigest().encode())


class Reset(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(1)
        self.request.sendall(b"last words")
        self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.request.close()


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


files = functools.partial(Files, directory=FOLDER / "www")
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(FOLDER / "site.pem", FOLDER / "site.key")
secure = Server(("", 443), files)
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
plain = {7: Echo, 8: Digest, 9: Reset, 22: Banner, 53: NamesOverTcp, 80: files}
for server in [
    secure,
    socketserver.UDPServer((NAME_SERVER, 53), NamesOverUdp),
    *(Server(("", port), handler) for port, handler in plain.items()),
]:
    threading.Thread(target=server.serve_forever, daemon=True).start()
# Connections wait here for ever, and cost no thread.
waiting_room = socket.create_server(("", 11), backlog=4096)
print("ready", flush=True)
sys.stdin.read()

"""A loopback proxy that counts the bytes of its connections, and cuts or holds them on cue.

    trap = proxy.cut(b"PUT ", request_bytes=1000)    # break a PUT after its first 1000 bytes
    trap = proxy.hold(b"/content", reply_bytes=0)    # stall before the reply's first byte
    trap.wait(); trap.release()

A trap takes the next request whose first line contains the pattern. Headers count as bytes.
"""

import contextlib
import re
import socket
import threading

from support.waiting import PATIENCE

REQUEST_LINE = re.compile(rb"(GET|PUT|POST|PATCH|DELETE) /\S* HTTP/1\.1\r\n")


class Trap:
    def __init__(self, pattern, *, holds, request_bytes=None, reply_bytes=None, then_refuse=False):
        assert (request_bytes is None) != (reply_bytes is None)
        self.pattern = pattern
        self.holds = holds
        self.then_refuse = then_refuse
        self.on_reply = request_bytes is None
        self.bytes_left = reply_bytes if self.on_reply else request_bytes
        self.sprung = threading.Event()
        self.released = threading.Event()
        self.connection_ended = threading.Event()

    def wait(self):
        assert self.sprung.wait(PATIENCE), f"no request like {self.pattern} reached the trap"

    def release(self):
        self.released.set()


class Proxy:
    """Has `url`, `access`, `request_bytes`, `reply_bytes` and `requests` (their first lines)."""

    def __init__(self, server):
        self.server = server
        self.request_bytes = self.reply_bytes = 0
        self.requests = []
        # While set, new connections are closed at once.
        self.refusing = False
        self._lock = threading.Lock()
        self._waiting_traps = []
        self._all_traps = []
        self._connections = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.access = {"url": self.url, "api_key": server.key}
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, pattern, **where):
        """Takes `request_bytes` or `reply_bytes`. `then_refuse=True` makes the cut an outage."""
        return self._set(Trap(pattern, holds=False, **where))

    def hold(self, pattern, **where):
        return self._set(Trap(pattern, holds=True, **where))

    def count(self, pattern):
        """How many requests have had `pattern` in their first line."""
        return sum(pattern in line for line in self.requests)

    @property
    def open_connections(self):
        return len(self._connections)

    def cut_all(self):
        for connection in self._connections.copy():
            connection.cut()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for trap in self._all_traps:
            trap.release()
        self.cut_all()

    def _set(self, trap):
        with self._lock:
            self._waiting_traps.append(trap)
            self._all_traps.append(trap)
        return trap

    def _trap_for(self, request_line):
        with self._lock:
            self.requests.append(request_line)
            for trap in self._waiting_traps:
                if trap.pattern in request_line:
                    self._waiting_traps.remove(trap)
                    return trap
        return None

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            if self.refusing:
                client.close()
            else:
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        path = self.server.url.removeprefix("unix://") if "unix:" in self.server.url else None
        upstream = socket.socket(socket.AF_UNIX if path else socket.AF_INET)
        with client, upstream, contextlib.suppress(OSError):
            upstream.connect(path or ("127.0.0.1", self.server.port))
            connection = _Connection(self, client, upstream)
            self._connections.add(connection)
            replies = threading.Thread(target=connection.pump, args=(True,), daemon=True)
            replies.start()
            connection.pump(False)
            replies.join()
            self._connections.discard(connection)
            for trap in connection.sprung:
                trap.connection_ended.set()


class _Connection:
    def __init__(self, proxy, client, upstream):
        self.proxy, self.client, self.upstream = proxy, client, upstream
        self.trap = None
        self.sprung = []
        for end in (client, upstream):
            if end.family != socket.AF_UNIX:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def cut(self):
        for end in (self.client, self.upstream):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def pump(self, is_reply):
        source = self.upstream if is_reply else self.client
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if not is_reply and (line := REQUEST_LINE.match(data)):
                    self.trap = self.proxy._trap_for(line.group())
                if not self._pass_on(data, is_reply):
                    break
        self.cut()

    def _pass_on(self, data, is_reply):
        """Returns whether the connection goes on."""
        trap = self.trap
        if trap is not None and trap.on_reply == is_reply:
            if len(data) > trap.bytes_left:
                self._send(data[: trap.bytes_left], is_reply)
                data, self.trap = data[trap.bytes_left :], None
                self.proxy.refusing |= trap.then_refuse
                if trap.then_refuse:
                    self.proxy.cut_all()
                self.sprung.append(trap)
                trap.sprung.set()
                if not trap.holds:
                    return False
                trap.released.wait()
            else:
                trap.bytes_left -= len(data)
        self._send(data, is_reply)
        return True

    def _send(self, data, is_reply):
        with self.proxy._lock:
            if is_reply:
                self.proxy.reply_bytes += len(data)
            else:
                self.proxy.request_bytes += len(data)
        (self.client if is_reply else self.upstream).sendall(data)

"""A bucket as other tools see it, and a proxy before it that fails requests on cue.

fault = gate.fail("PUT", "report.txt", "error")     # each such request, until fault.end()
fault = gate.fail("GET", "big", "cut", times=1)
"""

import contextlib
import hashlib
import hmac
import http.client
import math
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote
from xml.etree import ElementTree

from sandbank import S3Mount
from support.waiting import PATIENCE

ERROR = b"<Error><Code>InternalError</Code><Message>injected</Message></Error>"


class Prefix:
    """A part of a `Bucket` that no other test uses. Keys are relative to it."""

    def __init__(self, bucket):
        self.bucket, self.name = bucket, uuid.uuid4().hex

    def mount(self, url=None, **options):
        return S3Mount(
            self.bucket.name,
            prefix=self.name,
            endpoint_url=url or self.bucket.url,
            access_key_id=self.bucket.key,
            secret_access_key=self.bucket.secret,
            **{"read_only": False} | options,
        )

    def put(self, key, content=b"", **metadata):
        headers = {f"x-amz-meta-{name}": value for name, value in metadata.items()}
        self._request("PUT", key, body=content, headers=headers)

    def get(self, key):
        return self._request("GET", key)[1]

    def headers(self, key):
        return self._request("HEAD", key)[0]

    def delete(self, key):
        self._request("DELETE", key)

    def keys(self):
        found, query = [], {"list-type": "2", "prefix": f"{self.name}/"}
        while True:
            page = ElementTree.fromstring(self._request("GET", None, query)[1])
            found += [key.text.partition("/")[2] for key in page.iterfind("{*}Contents/{*}Key")]
            if not (token := page.findtext("{*}NextContinuationToken")):
                return sorted(filter(None, found))
            query["continuation-token"] = token

    def contents(self):
        return {key: self.get(key) for key in self.keys() if not key.endswith("/")}

    def open_uploads(self, key):
        """How many uploads in parts to `key` have begun and not ended."""
        query = {"uploads": "", "prefix": f"{self.name}/{key}"}
        page = ElementTree.fromstring(self._request("GET", None, query)[1])
        return len(page.findall("{*}Upload"))

    def _request(self, method, key, query=None, body=b"", headers=None):
        """Signs by hand, since an SDK would be the tests' heaviest dependency."""
        path = quote(f"/{self.bucket.name}" + ("" if key is None else f"/{self.name}/{key}"))
        query = "&".join(f"{k}={quote(v, safe='')}" for k, v in sorted((query or {}).items()))
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        payload = "UNSIGNED-PAYLOAD"
        host = f"127.0.0.1:{self.bucket.port}"
        headers = {"host": host, "x-amz-content-sha256": payload, "x-amz-date": now} | (
            headers or {}
        )
        signed = ";".join(sorted(headers))
        lines = "".join(f"{name}:{headers[name]}\n" for name in sorted(headers))
        digest = hashlib.sha256("\n".join([method, path, query, lines, signed, payload]).encode())
        scope = f"{now[:8]}/us-east-1/s3/aws4_request"
        signature = f"AWS4{self.bucket.secret}".encode()
        for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest.hexdigest()}"]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.bucket.key}/{scope}, "
            f"SignedHeaders={signed}, Signature={signature.hex()}"
        )
        with contextlib.closing(http.client.HTTPConnection(host, timeout=PATIENCE)) as connection:
            connection.request(method, f"{path}?{query}" if query else path, body, headers)
            reply = connection.getresponse()
            content = reply.read()
        assert reply.status < 300, (method, key, reply.status, content)
        return reply.headers, content


class Fault:
    """What happens to a request:

    error       500, and the store never sees it
    throttle    503 with SlowDown, and the store never sees it
    error body  200 with an error's text
    lost reply  the store carries it out, and the connection closes
    cut         the reply stops halfway
    hold        it waits until the fault ends, and then the connection closes
    """

    def __init__(self, method, pattern, kind, times, after):
        assert kind in ("error", "throttle", "error body", "lost reply", "cut", "hold")
        self.method, self.pattern, self.kind = method, pattern, kind
        self.left, self.spared = times, after
        self.sprung, self.ended = threading.Event(), threading.Event()

    def takes(self, method, path):
        if self.method not in (None, method) or self.pattern not in path:
            return False
        self.spared -= 1
        if self.spared >= 0 or self.left <= 0 or self.ended.is_set():
            return False
        self.left -= 1
        self.sprung.set()
        return True

    def wait(self):
        assert self.sprung.wait(PATIENCE), f"no {self.method} of {self.pattern!r} came"

    def end(self):
        self.ended.set()


class Gate(ThreadingHTTPServer):
    """Has `url` and `requests`, each a method and a path."""

    request_queue_size = 256

    def __init__(self, bucket):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.bucket, self.url = bucket, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.requests, self.lock = [], [], threading.Lock()
        # A part that this gate still relays for a killed server must not race with the abort.
        self.parts_lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def fail(self, method, pattern="", kind="error", *, times=math.inf, after=0):
        """Fails requests whose path and query contain `pattern`, but for the first `after`."""
        self.faults.append(Fault(method, pattern, kind, times, after))
        return self.faults[-1]

    def mend(self):
        for fault in self.faults:
            fault.end()

    def handle_error(self, request, client_address):
        """Clients go away in mid-request, as when their server is killed."""

    def close(self):
        self.mend()
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        gate = self.server
        length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            # Its sender was killed. The store would wait for the rest, and hold the upload.
            self.close_connection = True
            return
        with gate.lock:
            gate.requests.append((self.command, self.path))
            fault = next((one for one in gate.faults if one.takes(self.command, self.path)), None)
        kind = fault and fault.kind
        self.close_connection = fault is not None
        if kind == "hold":
            fault.ended.wait(4 * PATIENCE)
        elif kind == "throttle":
            slow = ERROR.replace(b"InternalError", b"SlowDown")
            self.answer(503, [("content-length", len(slow)), ("connection", "close")], slow)
        elif kind in ("error", "error body"):
            headers = [("content-length", len(ERROR)), ("connection", "close")]
            self.answer(500 if kind == "error" else 200, headers, ERROR)
        else:
            store = http.client.HTTPConnection("127.0.0.1", gate.bucket.port, timeout=PATIENCE)
            turn = gate.parts_lock if "uploadId" in self.path else contextlib.nullcontext()
            with contextlib.closing(store), turn:
                store.request(self.command, self.path, body, dict(self.headers))
                reply = store.getresponse()
                content = reply.read()
            headers = [one for one in reply.getheaders() if one[0].lower() != "transfer-encoding"]
            if reply.chunked:
                headers.append(("content-length", len(content)))
            if kind != "lost reply":
                self.answer(
                    reply.status, headers, content[: len(content) // 2] if kind else content
                )

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

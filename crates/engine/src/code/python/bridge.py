"""Starts one Jupyter kernel in a sandbox, and stands between it and the server.

Each line of its input and output is JSON; `kernel.rs` has the other side. It exits with the kernel.
It uses only the standard library, since the kernel may live in another environment than the
sandbox's `python3`.
"""

from __future__ import annotations

import contextlib
import hmac
import importlib.util
import json
import os
import re
import select
import shlex
import shutil
import signal
import site
import socket
import string
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any, Callable, NoReturn

PIECE = 1 << 18
LOG_BYTES = 2000
REPEAT_SECONDS = 2
DELIMITER = b"<IDS|MSG>"
COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
TEXT_FORMS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/javascript": "javascript",
}
JSON_FORMS = {"application/json": "json", "e2b/data": "data", "e2b/chart": "chart"}
# Kernels' names and languages that serve for a language, besides its own name.
STAND_INS = {"python": ["python3"], "javascript": ["typescript"]}


def literal(text: str) -> str:
    """Python, JavaScript, R and Java all read this as the same string."""
    return json.dumps(text, ensure_ascii=False)


# How each language quotes text, sets a variable, and removes one.
VARIABLES: dict[str, tuple[Callable[[str], str], str, str]] = {
    "python": (literal, "__import__('os').environ[{}] = {}", "__import__('os').environ.pop({}, 0)"),
    "javascript": (literal, "void (process.env[{}] = {});", "void delete process.env[{}];"),
    "typescript": (literal, "void (process.env[{}] = {});", "void delete process.env[{}];"),
    "r": (literal, "do.call(Sys.setenv, setNames(list({1}), {0}))", "Sys.unsetenv({})"),
    "java": (literal, "System.setProperty({}, {});", "System.clearProperty({});"),
    "bash": (shlex.quote, "export {}={}", "unset {}"),
}


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "replace")


def decode(data: bytes) -> Any:
    return json.loads(data.decode("utf-8", "replace"), parse_constant=lambda _: None)


def installed_kernels() -> dict[str, Any]:
    """Each kernel's spec by its name, from the folders that Jupyter searches."""
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    user = [os.environ.get("JUPYTER_DATA_DIR") or f"{shared}/jupyter"]
    user.append(f"{site.getuserbase()}/share/jupyter")
    own = [f"{sys.prefix}/share/jupyter"]
    folders = os.environ.get("JUPYTER_PATH", "").split(":")
    folders += own + user if sys.prefix != sys.base_prefix else user + own
    specs: dict[str, Any] = {}
    for folder in filter(None, [*folders, "/usr/local/share/jupyter", "/usr/share/jupyter"]):
        with contextlib.suppress(OSError):
            for kernel in sorted(Path(folder, "kernels").iterdir()):
                with contextlib.suppress(OSError, ValueError):
                    spec = json.loads((kernel / "kernel.json").read_bytes())
                    specs.setdefault(kernel.name.lower(), {**spec, "folder": str(kernel)})
    if importlib.util.find_spec("ipykernel"):
        argv = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        specs.setdefault("python3", {"argv": argv, "language": "python", "folder": ""})
    return specs


def choose(specs: dict[str, Any], language: str) -> Any:
    names = [language, *STAND_INS.get(language, [])]
    by_name = [specs[name] for name in names if name in specs]
    by_language = [it for name in names for it in specs.values() if language_of(it) == name]
    return next(iter(by_name + by_language), None)


def language_of(spec: Any) -> str:
    return str(spec.get("language", "")).lower()


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


def ipython_folder() -> str:
    """IPython runs the scripts that it finds there, so no other user may have made it."""
    folder = f"/dev/shm/ipython-{os.getuid()}"
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    is_own = os.lstat(folder).st_uid == os.getuid()
    return folder if is_own else tempfile.mkdtemp(prefix="ipython-", dir="/dev/shm")


def connect(address: Any, name: str) -> socket.socket:
    host, port = address["ip"], address[f"{name}_port"]
    is_local = address["transport"] == "ipc"
    connection = socket.socket(socket.AF_UNIX if is_local else socket.AF_INET)
    if not is_local:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.connect(f"{host}-{port}" if is_local else (host, port))
    return connection


class Channel:
    """One ZeroMQ connection: ZMTP 3.0 (RFC 23), with the NULL mechanism."""

    def __init__(self, connection: socket.socket, kind: bytes) -> None:
        self.socket = connection
        self.is_ready = False
        self._kind, self._unread, self._is_greeted = kind, bytearray(), False
        self._frames: list[bytes] = []
        self.socket.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0"))

    @staticmethod
    def _frame(flags: int, body: bytes) -> bytes:
        is_long = len(body) > 255
        return bytes([flags | 2 * is_long]) + len(body).to_bytes(8 if is_long else 1, "big") + body

    def send(self, *frames: bytes) -> None:
        earlier = b"".join(self._frame(1, frame) for frame in frames[:-1])
        self.socket.sendall(earlier + self._frame(0, frames[-1]))

    def receive(self) -> list[list[bytes]]:
        """Reads once, and gives the messages that are now whole."""
        unread, messages = self._unread, []
        data = self.socket.recv(PIECE)
        if not data:
            raise ConnectionResetError
        unread += data
        if not self._is_greeted and len(unread) >= 64:
            del unread[:64]
            self._is_greeted = True
            kind = len(self._kind).to_bytes(4, "big") + self._kind
            self.socket.sendall(self._frame(4, b"\x05READY\x0bSocket-Type" + kind))
        while self._is_greeted and unread:
            flags = unread[0]
            start = 9 if flags & 2 else 2
            end = start + int.from_bytes(unread[1:start], "big")
            if len(unread) < end:
                break
            if flags & 4:
                self.is_ready = True
            else:
                self._frames.append(bytes(unread[start:end]))
                if not flags & 1:
                    messages.append(self._frames)
                    self._frames = []
            del unread[:end]
        return messages


class Bridge:
    def __init__(self, settings: Any, spec: Any) -> None:
        self.settings, self.spec = settings, spec
        self.is_deno = Path(spec["argv"][0]).name == "deno"
        self.key = os.urandom(16).hex()
        self.channels: dict[str, Channel] = {}
        # The kernel drops what is not read at once, so output waits here for a slow client.
        self.outbox = bytearray()
        self.unread, self.log = bytearray(), b""
        self.requests: deque[Any] = deque()
        self.messages: deque[tuple[str, str, Any]] = deque()
        self.is_interrupted = False
        self.running = ""
        # In memory, so that starting a kernel changes none of the sandbox's files.
        self.folder = tempfile.mkdtemp(prefix="kernel-", dir="/dev/shm")
        self.wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        os.set_blocking(1, False)

    def start(self) -> None:
        names = ["shell", "iopub", "control", "stdin", "hb"]
        address: dict[str, Any]
        # Any user can read a kernel's output at a port, but not every kernel knows Unix sockets.
        if any(word.startswith(("ipykernel", "bash_kernel")) for word in self.spec["argv"]):
            address, ports = {"transport": "ipc", "ip": f"{self.folder}/socket"}, [1, 2, 3, 4, 5]
        else:
            address, ports = {"transport": "tcp", "ip": "127.0.0.1"}, free_ports(len(names))
        address.update({f"{name}_port": port for name, port in zip(names, ports)})
        file = Path(self.folder, "kernel.json")
        file.write_bytes(encode({**address, "signature_scheme": "hmac-sha256", "key": self.key}))
        self.launch(str(file))
        for name, kind in [("shell", b"DEALER"), ("control", b"DEALER"), ("iopub", b"SUB")]:
            while name not in self.channels or not self.channels[name].is_ready:
                if name not in self.channels:
                    with contextlib.suppress(ConnectionRefusedError, FileNotFoundError):
                        self.channels[name] = Channel(connect(address, name), kind)
                self.pump(0.02)
        self.channels["iopub"].send(b"\x01")
        # Nothing acknowledges a subscription, so ask until an answer comes through it.
        while not any(kind == "status" and parent for kind, parent, _ in self.messages):
            self.send("shell", "kernel_info_request", {})
            deadline = time.monotonic() + 0.2
            while not self.messages and time.monotonic() < deadline:
                self.pump(0.2)
            self.pump(0.01)
        self.set_up()
        shutil.rmtree(file.parent, ignore_errors=True)

    def launch(self, connection_file: str) -> None:
        fields = {"connection_file": connection_file, "resource_dir": self.spec["folder"]}
        fields["prefix"] = sys.prefix
        argv = [
            re.sub(r"\{(\w+)\}", lambda found: fields.get(found[1], found[0]), word)
            for word in self.spec["argv"]
        ]
        if argv[0] in ("python", "python3"):
            argv[0] = sys.executable
        env = {"NO_COLOR": "1", **os.environ, "JPY_PARENT_PID": str(os.getpid())}
        if not os.path.isdir(os.path.expanduser("~/.ipython")):
            env.setdefault("IPYTHONDIR", ipython_folder())
        for name, value in self.spec.get("env", {}).items():
            env[name] = string.Template(value).safe_substitute(os.environ)
        self.is_ipython = any(word.startswith("ipykernel") for word in argv)
        if self.is_ipython:
            # Its database would be a change in every step, and stand in the way of a restore.
            argv.append("--HistoryManager.enabled=False")
        self.log_reader, writer = os.pipe()
        try:
            self.kernel = subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                start_new_session=True,
            )
        except OSError as error:
            sys.exit(f"cannot run {argv[0]}: {error.strerror}")

    def set_up(self) -> None:
        if self.is_ipython:
            saves = self.settings["shows_saved_images"]
            install = f"install(describe_figure, shows_saved_images={saves})"
            sources = [self.settings["charts"], self.settings["display"], install]
            body = f"for source in {sources!r}: exec(source)"
            self.execute(f"exec({body!r}, {{'__name__': 'sandbank'}})", silent=True)
        elif language_of(self.spec) == "java":
            self.execute("System.getenv().forEach(System::setProperty);", silent=True)
        elif self.is_deno:
            require = '(await import("node:module")).createRequire(Deno.cwd() + "/")'
            self.execute(f"void (globalThis.require = {require});", silent=True)

    def send(self, channel: str, kind: str, content: object) -> str:
        id, date = os.urandom(16).hex(), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        header = {"msg_id": id, "msg_type": kind, "date": date, "version": "5.3"}
        header.update(session="sandbank", username="sandbank")
        parts = [encode(header), b"{}", b"{}", encode(content)]
        signature = hmac.new(self.key.encode(), b"".join(parts), "sha256").hexdigest()
        try:
            self.channels[channel].send(DELIMITER, signature.encode(), *parts)
        except ConnectionError:
            self.end()
        return id

    def say(self, kind: str, value: object) -> None:
        self.outbox += encode({kind: value}) + b"\n"

    def pump(self, timeout: float | None) -> None:
        """Waits for anything to happen, and moves what can be moved."""
        if self.outbox:
            with contextlib.suppress(BlockingIOError):
                del self.outbox[: os.write(1, self.outbox)]
        sockets = {channel.socket.fileno(): name for name, channel in self.channels.items()}
        watched = [0, self.wakeup, self.log_reader, *sockets]
        ready = select.select(watched, [1] if self.outbox else [], [], timeout)[0]
        for descriptor in ready:
            if descriptor in sockets:
                self.read_channel(sockets[descriptor])
            elif descriptor == self.log_reader:
                self.log = (self.log + os.read(descriptor, PIECE))[-LOG_BYTES:]
            elif descriptor == 0:
                self.read_requests()
            elif os.read(descriptor, PIECE) and self.kernel.poll() is not None:
                self.end()

    def read_channel(self, name: str) -> None:
        try:
            messages = self.channels[name].receive()
        except ConnectionError:
            self.end()
        if name == "iopub":
            self.keep(messages)

    def keep(self, messages: list[list[bytes]]) -> None:
        for frames in messages:
            header, parent, _, content = frames[frames.index(DELIMITER) + 2 :][:4]
            cause = (decode(parent) or {}).get("msg_id", "")
            self.messages.append((decode(header)["msg_type"], cause, decode(content)))

    def read_requests(self) -> None:
        data = os.read(0, PIECE)
        if not data:
            self.kernel.kill()
            self.end()
        self.unread += data
        if b"\n" in data:
            *lines, self.unread = self.unread.split(b"\n")
            for request in map(json.loads, lines):
                self.is_interrupted = request == "interrupt"
                if not self.is_interrupted:
                    self.requests.append(request)

    def end(self) -> NoReturn:
        """Passes on the kernel's last output, and exits as it did."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.kernel.wait(2)
        self.kernel.kill()
        status = self.kernel.wait()
        iopub = self.channels.get("iopub")
        with contextlib.suppress(ConnectionError):
            while iopub and select.select([iopub.socket], [], [], 0)[0]:
                self.keep(iopub.receive())
        for kind, parent, content in self.messages:
            if self.running and parent == self.running:
                self.pass_on(kind, content)
        if select.select([self.log_reader], [], [], 0)[0]:
            self.log = (self.log + os.read(self.log_reader, PIECE))[-LOG_BYTES:]
        shutil.rmtree(self.folder, ignore_errors=True)
        os.set_blocking(1, True)
        sys.stdout.buffer.write(self.outbox)
        sys.stderr.buffer.write(self.log)
        sys.exit(128 - status if status < 0 else status)

    def interrupt(self) -> None:
        if self.spec.get("interrupt_mode") == "message":
            self.send("control", "interrupt_request", {})
        else:
            os.killpg(self.kernel.pid, signal.SIGINT)

    def submit(self, code: str, *, silent: bool) -> str:
        request = {"code": code, "silent": silent, "store_history": not silent}
        rest = {"user_expressions": {}, "allow_stdin": False, "stop_on_error": False}
        return self.send("shell", "execute_request", {**request, **rest})

    def execute(self, code: str, *, silent: bool) -> int | None:
        """Gives the kernel's number for the run, once all of its output is in."""
        id, flush = self.submit(code, silent=silent), None
        self.running = "" if silent else id
        count, has_begun, deadline, next_signal = None, False, None, 0.0
        while True:
            while self.messages:
                kind, parent, content = self.messages.popleft()
                if parent not in (id, flush):
                    continue
                is_idle = kind == "status" and content["execution_state"] == "idle"
                if parent == flush:
                    is_over = kind == "error" or content.get("text") == id
                elif is_idle and self.is_deno and not silent:
                    # Deno's output has a queue of its own, which "idle" can overtake. What is
                    # still there comes out under the next request, so send a mark through it.
                    mark = f'Deno.jupyter.broadcast("stream", {{name: "stdout", text: "{id}"}})'
                    flush, is_over = self.submit(f"void await {mark};", silent=True), False
                else:
                    is_over = is_idle
                if is_over:
                    self.running = ""
                    return count
                if kind == "execute_input":
                    if parent == id:
                        count, has_begun = content.get("execution_count"), True
                elif not silent:
                    self.pass_on(kind, content)
            if self.is_interrupted:
                deadline = deadline or time.monotonic() + self.settings["grace"]
                # A kernel ignores an interrupt that comes before it has begun, and can miss one
                # that reaches the wrong thread.
                if has_begun and not (silent or flush) and time.monotonic() > next_signal:
                    self.interrupt()
                    next_signal = time.monotonic() + REPEAT_SECONDS
                if time.monotonic() > deadline:
                    self.kernel.kill()
            self.pump(deadline and 0.1)

    def pass_on(self, kind: str, content: Any) -> None:
        if kind == "stream":
            name, text = "stderr" if content["name"] == "stderr" else "stdout", content["text"]
            for start in range(0, len(text), PIECE):
                self.say(name, text[start : start + PIECE])
        elif kind in ("display_data", "execute_result"):
            self.pass_result(content["data"], is_main=kind == "execute_result")
        elif kind == "error":
            lines = "\n".join(content.get("traceback") or [])
            fields = {"name": content["ename"], "value": content["evalue"], "traceback": lines}
            plain = {name: COLOUR.sub("", str(text))[-4 * PIECE :] for name, text in fields.items()}
            self.say("exception", plain)

    def pass_result(self, forms: dict[str, Any], *, is_main: bool) -> None:
        result: dict[str, Any] = {}
        for media_type, value in forms.items():
            if media_type in TEXT_FORMS and isinstance(value, (str, list)):
                result[TEXT_FORMS[media_type]] = "".join(value) if type(value) is list else value
            elif media_type in JSON_FORMS:
                result[JSON_FORMS[media_type]] = value
            else:
                result.setdefault("extra", {})[media_type] = value
        for name in result.keys() & {"png", "jpeg", "pdf"}:
            result[name] = "".join(result[name].split())
        limit = self.settings["max_result_bytes"]
        sizes = {name: len(encode(value)) for name, value in result.items()}
        while sum(sizes.values()) > limit:
            name = max(sizes, key=sizes.__getitem__)
            del result[name], sizes[name]
            self.say("stderr", f"A result is over {limit >> 20} MiB, so its {name} is left out.\n")
        if forms:
            self.say("result", {**result, "is_main_result": is_main})

    def set_variables(self, values: dict[str, str | None]) -> None:
        quote, assign, remove = VARIABLES[language_of(self.spec)]
        lines = [
            remove.format(quote(name))
            if value is None
            else assign.format(quote(name), quote(value))
            for name, value in values.items()
        ]
        self.execute("\n".join(lines), silent=True)

    def run(self, code: str, env: dict[str, str | None]) -> None:
        if env:
            self.set_variables(env)
        count = None if self.is_interrupted else self.execute(code, silent=False)
        was_interrupted, self.is_interrupted = self.is_interrupted, False
        if env:
            self.set_variables({name: os.environ.get(name) for name in env})
        self.say("done", {"count": count, "was_interrupted": was_interrupted})

    def serve(self) -> NoReturn:
        self.start()
        self.say("ready", {"takes_env": language_of(self.spec) in VARIABLES})
        while True:
            while self.requests:
                self.run(**self.requests.popleft())
            self.pump(None)
            self.messages.clear()


def main() -> None:
    settings = json.loads(sys.stdin.buffer.readline())
    specs = installed_kernels()
    spec = choose(specs, settings["language"])
    if spec is None:
        print(json.dumps({"missing": sorted(specs)}))
    else:
        Bridge(settings, spec).serve()


if __name__ == "__main__":
    main()

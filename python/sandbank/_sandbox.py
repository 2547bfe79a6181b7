"""A sandbox, with calls that block."""

from __future__ import annotations

import builtins
import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from sandbank import _commands, _native
from sandbank._code import CodeContext, CodeResult, Contexts, Execution, Gatherer, context_id
from sandbank._commands import DEFAULT_MAX_OUTPUT, Command, CommandLine, CommandOptions, OnText
from sandbank._connection import ServerOptions, client
from sandbank._files import Files
from sandbank._history_types import (
    LOG_PAGE,
    AnySnapshot,
    Change,
    LogEntry,
    OnConflict,
    RestoreReport,
    Snapshot,
    log_entry,
    optional_reference,
    reference,
    restore_report,
    snapshot_info,
)
from sandbank._mounts import Mount, MountInfo, mount_info, mount_request
from sandbank._network import (
    Network,
    NetworkInfo,
    PortInfo,
    checked_port,
    network_info,
    network_request,
    port_info,
)
from sandbank._options import encode_path, several
from sandbank._secrets import Secret, secret_requests
from sandbank._services import Service, ServiceInfo, service_infos, service_requests
from sandbank._settings import AnyOnTimeout, Metrics, Settings, sample, size, update_request
from sandbank._storage_types import PruneReport, prune_report
from sandbank._store import Comparable, Store, comparable
from sandbank._streams import Content
from sandbank._types import (
    AnyPath,
    AnyVolume,
    CommandInfo,
    CommandResult,
    Grant,
    SandboxInfo,
    VolumeMount,
    command_info,
    sandbox_info,
)
from sandbank._volumes import mount_requests
from sandbank.errors import SandboxGone

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _new(made: _native.Sandbox) -> Sandbox:
    sandbox = Sandbox(made)
    try:
        for warning in made.warnings:
            warnings.warn(warning, stacklevel=3)
    except BaseException:
        # A filter made the warning an error, so nobody will receive the sandbox.
        sandbox._discard()
        raise
    return sandbox


class Sandbox:
    """Get one from `create`, `connect` or `fork`. Leaving its `with` block deletes it.

    Any number of threads may share it.
    """

    id: str
    files: Files
    contexts: Contexts
    """The kernels behind `run_code`."""
    store: Store
    """The snapshots on its server."""

    def __init__(self, sandbox: _native.Sandbox) -> None:
        self._sandbox, self.id, self.files = sandbox, sandbox.id, Files(sandbox)
        self.store, self.contexts = Store._of(sandbox.client), Contexts(sandbox)

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    @staticmethod
    def create(
        image: str | None = None,
        *,
        name: str | None = None,
        snapshot: AnySnapshot | None = None,
        manifest: AnyPath | None = None,
        mounts: Mapping[str, Mount] | None = None,
        volumes: Mapping[str, AnyVolume | VolumeMount] | None = None,
        network: Network | bool | None = None,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, Secret] | None = None,
        user: str | None = None,
        cwd: AnyPath | None = None,
        sudo: bool | None = None,
        services: Mapping[str, Service | str | None] | Literal[False] | None = None,
        entrypoint: bool = False,
        metadata: Mapping[str, str] | None = None,
        grants: Iterable[Grant] | None = None,
        timeout: float | None = None,
        on_timeout: AnyOnTimeout = "delete",
        auto_resume: bool = False,
        retention: float | None = None,
        memory: int | str | None = None,
        cpus: float | None = None,
        processes: int | None = None,
        disk: int | str | None = None,
        nested: bool = False,
        durable: bool | None = None,
        track: bool | None = None,
        **server: Unpack[ServerOptions],
    ) -> Sandbox:
        """Makes a sandbox, which is deleted, paused or stopped after `timeout` seconds, if given.

        `name` is its alone, and serves wherever its id does. With `auto_resume`, a command or a
        connection resumes it. After `retention` seconds paused or stopped, it is deleted.
        It starts with the files of `snapshot`, if any. `image` defaults to that one's, or "host".
        It may be an OCI image, which is pulled if it is missing, or the name of a snapshot.
        Each of `secrets` is a variable that holds a placeholder, which works only for its hosts.
        `user` and `cwd` are the defaults of its calls, in place of the image's or the snapshot's.
        With `sudo=False` no process can become root, though calls can still name root.
        It returns once `services` are ready. They add to the snapshot's: None leaves one of those
        out, and `services=False` all. `entrypoint` runs the image's ENTRYPOINT and CMD as one.
        `memory` and `disk` are bytes, or text like "2 GiB". Absent limits are the server's.
        `nested` lets commands make user namespaces and mounts, as bubblewrap and Chromium do.
        `durable=False` makes writes quicker, and promises nothing after a crash of the machine.
        With `track=True`, every command and file call is a step of the log, with its changes.
        `manifest` names a TOML, YAML or JSON file. Where both give a setting, the argument stands.
        """
        limits = {
            "memory": size(memory),
            "cpus": cpus,
            "processes": processes,
            "disk": size(disk),
        }
        request = {
            "name": name,
            "image": image,
            "snapshot": optional_reference(snapshot),
            "env": dict(env or {}),
            "secrets": secret_requests(secrets),
            "user": user,
            "cwd": None if cwd is None else encode_path(cwd),
            "sudo": sudo,
            "services": service_requests(services or {}),
            "entrypoint": entrypoint,
            "no_services": services is False,
            "metadata": dict(metadata or {}),
            "grants": [
                {
                    "host_path": encode_path(grant.host_path),
                    "path": encode_path(grant.path),
                    "read_only": grant.read_only,
                }
                for grant in grants or ()
            ],
            "volumes": mount_requests(volumes),
            "network": None if network is None else network_request(network),
            "limits": limits,
            "nested": nested,
            "durable": durable,
            "track": track,
            "timeout": timeout,
            "lifetime": {
                "on_timeout": on_timeout,
                "auto_resume": auto_resume,
                "retention": retention,
            },
        }
        buckets = [mount_request(path, mount) for path, mount in dict(mounts or {}).items()]
        file = None if manifest is None else os.fsdecode(manifest)
        return _new(client(server).create(request, buckets, file))

    @staticmethod
    def connect(id: str, **server: Unpack[ServerOptions]) -> Sandbox:
        """Finds a sandbox by its id or its name."""
        return Sandbox(client(server).connect(id))

    @staticmethod
    def list(**server: Unpack[ServerOptions]) -> builtins.list[SandboxInfo]:
        """Describes all of the server's sandboxes."""
        return [sandbox_info(reply) for reply in client(server).list()]

    def info(self) -> SandboxInfo:
        """Describes the sandbox as it is now."""
        return sandbox_info(self._sandbox.call("info", {}))

    def update(self, **settings: Unpack[Settings]) -> SandboxInfo:
        """Changes all of these settings, or none. Limits hold at once, for all processes."""
        request = update_request(settings, lambda: self._sandbox.call("info", {}))
        return sandbox_info(self._sandbox.call("update", request))

    def metrics(self) -> builtins.list[Metrics]:
        """What it used over the last hour, oldest first. The last sample is taken now."""
        return [sample(reply) for reply in self._sandbox.call("metrics", {})]

    def set_timeout(self, timeout: float | None) -> SandboxInfo:
        """Has the sandbox time out this many seconds from now, or with None never."""
        return sandbox_info(self._sandbox.set_timeout(timeout))

    def delete(self) -> None:
        """Ends the sandbox's processes, waits for its uploads to buckets, and removes its files."""
        self._sandbox.call("delete", {})

    def purge(self) -> PruneReport:
        """Deletes it if need be, then its automatic snapshots and all that only they needed."""
        return prune_report(self._sandbox.call("purge", {}))

    def run(
        self,
        command: CommandLine,
        *,
        stdin: Content | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        max_output: int | None = DEFAULT_MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Runs text with bash, or a list as a program and its arguments, and waits for the end.

        A non-zero exit raises nothing. At `timeout` this raises `Timeout`, with `result` set. The
        result keeps the first `max_output` bytes of each stream; the callbacks see everything.
        """
        request = _commands.command_request(command, options)
        collector = _commands.Collector(max_output, on_stdout, on_stderr)
        id, is_tracked, exit = _commands.run(self._sandbox, request, stdin, collector)
        asked = options.get("track", False)
        tracker = _commands.Tracker(self._sandbox, id, asked=asked) if is_tracked else None
        return collector.finish(id, exit, tracker)

    def run_code(
        self,
        code: str,
        language: str = "python",
        timeout: float | None = None,
        *,
        context: CodeContext | str | None = None,
        env: Mapping[str, str] | None = None,
        track: bool = False,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        on_result: Callable[[CodeResult], object] | None = None,
        max_output: int | None = DEFAULT_MAX_OUTPUT,
    ) -> Execution:
        """Runs code in one of the image's Jupyter kernels, which keeps its variables.

        An exception in the code is the result's `error`. At `timeout` the code is interrupted, and
        this raises `Timeout`, with `execution` set. `env` holds for this run alone. The result
        keeps `max_output` characters of each stream, and of results; the callbacks see everything.
        """
        if not isinstance(code, str):
            raise TypeError(f"expected the code as text, not {type(code).__name__}")
        request = {
            "code": code,
            "language": None if context is not None and language == "python" else language,
            "context": None if context is None else context_id(context),
            "env": dict(env or {}),
            "timeout": timeout,
            "track": track,
        }
        gatherer = Gatherer(max_output, on_stdout, on_stderr, on_result)
        return gatherer.finish(self._sandbox.run_code(request, gatherer.add), self._sandbox.client)

    def start(
        self, command: CommandLine, *, stdin: bool = False, **options: Unpack[CommandOptions]
    ) -> Command:
        """Starts a command in the background. `stdin=True` or `pty` keeps its input open."""
        request = _commands.command_request(command, options)
        request["stdin"] = stdin or request["pty"] is not None
        return Command(
            self._sandbox, self._sandbox.start(request), asked=options.get("track", False)
        )

    def commands(self) -> builtins.list[CommandInfo]:
        """Describes the commands that are running, and those that ended lately."""
        return [command_info(reply) for reply in self._sandbox.call("commands", {})]

    def attach(self, id: str) -> Command:
        """Finds a command that was started earlier, by any client."""
        return Command(self._sandbox, self._sandbox.command(id).info())

    def services(self) -> dict[str, ServiceInfo]:
        """Describes its services by name, each with its state and its recent output."""
        return service_infos(self._sandbox.call("services", {}))

    def restart_service(self, name: str) -> ServiceInfo:
        """Kills a service, starts it again, and waits until it is ready."""
        return service_infos(self._sandbox.call("start_services", {"restart": name}))[name]

    def add_user(self, name: str, *, groups: Iterable[str] = ()) -> int:
        """Makes a user and `groups`, where they are missing, and joins them. Gives the uid."""
        request = {"name": name, "groups": several("groups", groups)}
        return int(self._sandbox.call("add_user", request))

    def add_group(self, name: str) -> int:
        """Makes a group, unless there is one. Gives the gid."""
        return int(self._sandbox.call("add_group", {"name": name}))

    def snapshot(
        self,
        name: str | None = None,
        exclude: Iterable[str] | None = (),
        *,
        retention: float | None = None,
        keep_env: Iterable[str] = (),
    ) -> Snapshot:
        """Records all its changes to its image. The snapshot is durable, and outlives it.

        `exclude` has gitignore rules: `/a` starts at the root, `a/b` at its folder, and a bare
        name matches anywhere. After `retention` seconds, if given, it is deleted.
        With a `name` it keeps the sandbox's variables too, less those that look like credentials
        and are not in `keep_env`.
        """
        request = {
            "name": name,
            "exclude": several("exclude", exclude),
            "retention": retention,
            "keep_env": several("keep_env", keep_env),
        }
        return snapshot_info(self._sandbox.call("snapshot", request))

    def diff(
        self, snapshot: Comparable, other: Comparable | None = None, *, root: AnyPath = "/"
    ) -> builtins.list[Change]:
        """What changed under `root` from `snapshot` to `other`, or to this sandbox as it is now.

        Either may be a sandbox, so `fork.diff(box)` is what the fork has that `box` has not.
        """
        return self.store.diff(snapshot, self if other is None else other, root=root)

    def patch(
        self, snapshot: Comparable, other: Comparable | None = None, root: AnyPath | None = None
    ) -> str:
        """The same changes as a patch for `git apply`, with paths that start at `root`.

        The default is where the work was: /workspace, unless that is empty. Bytes that are not
        UTF-8 are kept as by `errors="surrogateescape"`.
        """
        return self.store.patch(snapshot, self if other is None else other, root)

    def restore(
        self,
        snapshot: AnySnapshot,
        paths: Iterable[AnyPath] | None = None,
        *,
        stop_processes: bool = False,
    ) -> RestoreReport:
        """Puts all files, or these paths and what is below them, back as the snapshot has them.

        It raises `Busy` if a process uses what would be replaced. `stop_processes` kills it.
        """
        return self._change("restore", paths, stop_processes, snapshot=reference(snapshot))

    def undo(
        self,
        step: CommandResult | Execution | LogEntry | RestoreReport | str | None = None,
        paths: Iterable[AnyPath] | None = None,
        on_conflict: OnConflict = "fail",
        *,
        stop_processes: bool = False,
    ) -> RestoreReport:
        """Takes back one step, or the latest that is not undone yet, and keeps all later work.

        It raises `Conflict` where later work changed the same lines, unless `on_conflict` settles
        that. Ours is the sandbox as it is now.
        """
        if isinstance(step, CommandResult | Execution | RestoreReport):
            step = step.step
        elif isinstance(step, LogEntry):
            step = step.id
        elif not isinstance(step, str | None):
            kind = type(step).__name__
            raise TypeError(f"expected a CommandResult, a LogEntry or a step's id, not {kind}")
        return self._change("undo", paths, stop_processes, step=step, on_conflict=on_conflict)

    def merge(
        self,
        other: Comparable,
        paths: Iterable[AnyPath] | None = None,
        on_conflict: OnConflict = "fail",
        *,
        stop_processes: bool = False,
    ) -> RestoreReport:
        """Brings in what another sandbox or a snapshot has changed since the two parted.

        It raises `Conflict` where both changed the same lines, unless `on_conflict` settles that.
        """
        theirs = comparable(other)
        return self._change("merge", paths, stop_processes, other=theirs, on_conflict=on_conflict)

    def _change(
        self, call: str, paths: Iterable[AnyPath] | None, stop_processes: bool, **more: object
    ) -> RestoreReport:
        chosen = None if paths is None else [encode_path(path) for path in several("paths", paths)]
        request = {"paths": chosen, "stop_processes": stop_processes, **more}
        return restore_report(self._sandbox.call(call, request))

    def fork(
        self,
        snapshot: AnySnapshot | None = None,
        *,
        name: str | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Sandbox:
        """Makes a sandbox with this one's settings, and its files or those of `snapshot`.

        Processes are not copied, and neither are the name and the timeout.
        """
        request = {
            "name": name,
            "snapshot": optional_reference(snapshot),
            "metadata": dict(metadata or {}),
            "timeout": timeout,
        }
        return _new(self._sandbox.fork(request))

    def log(
        self,
        path: AnyPath | None = None,
        *,
        limit: int | None = None,
        older_than: LogEntry | str | None = None,
        max_changes: int | None = None,
    ) -> builtins.list[LogEntry]:
        """Its steps, oldest first: all, or those that changed `path` or something below it.

        `limit` keeps only the newest. `older_than` passes over a step and all after it.
        `max_changes` cuts each step's list, and its `change_count` still counts them all.
        """
        request = {
            "path": None if path is None else encode_path(path),
            "limit": limit,
            "older_than": older_than.id if isinstance(older_than, LogEntry) else older_than,
            "max_changes": max_changes,
        }
        return [log_entry(reply) for reply in self._sandbox.call("log", request)]

    def steps(
        self, path: AnyPath | None = None, *, max_changes: int | None = None
    ) -> Iterator[LogEntry]:
        """The steps of `log`, newest first. It fetches a page at a time, as they are needed."""
        page = self.log(path, limit=LOG_PAGE, max_changes=max_changes)
        yield from reversed(page)
        while len(page) == LOG_PAGE:
            page = self.log(path, limit=LOG_PAGE, older_than=page[0], max_changes=max_changes)
            yield from reversed(page)

    def mount(self, path: AnyPath, mount: Mount) -> MountInfo:
        """Shows a bucket as the folder `path`."""
        return mount_info(self._sandbox.call("mount", mount_request(path, mount)))

    def mounts(self) -> builtins.list[MountInfo]:
        """Describes its mounts, each with what it has still to upload."""
        return [mount_info(reply) for reply in self._sandbox.call("mounts", {})]

    def flush(self, path: AnyPath | None = None) -> None:
        """Waits until the changes in every mount, or in the one at `path`, are in the bucket.

        `MountFailed` names the files that are not, and `VersionConflict` those that another writer
        changed first.
        """
        self._sandbox.call("flush", {"path": None if path is None else encode_path(path)})

    def unmount(self, path: AnyPath, discard: bool = False) -> None:
        """Flushes a mount and removes it. `discard` gives up what is not in the bucket yet."""
        self._sandbox.call("unmount", {"path": encode_path(path), "discard": discard})

    def set_volumes(self, volumes: Mapping[str, AnyVolume | VolumeMount]) -> SandboxInfo:
        """Replaces its volumes: at once if it is stopped, and otherwise when it next stops."""
        return sandbox_info(self._sandbox.call("set_volumes", {"volumes": mount_requests(volumes)}))

    def network(self) -> NetworkInfo:
        """Where it may connect, and what was refused lately."""
        return network_info(self._sandbox.call("network", {}))

    def set_network(self, network: Network | bool) -> NetworkInfo:
        """Replaces all of its network rules."""
        return network_info(self._sandbox.call("set_network", network_request(network)))

    def port(self, port: int, public: bool | None = None) -> PortInfo:
        """How to reach a port by HTTP. It needs its token until it is made `public`."""
        return port_info(self._sandbox.port(checked_port(port), public))

    def url(self, port: int, path: str = "/", public: bool | None = None) -> str:
        """A URL for `path` on a port. Unless the port is public, the token is in its query."""
        return self._sandbox.url(checked_port(port), path, public)

    def pause(self) -> SandboxInfo:
        """Freezes its processes. Its files stay reachable."""
        return sandbox_info(self._sandbox.call("pause", {}))

    def stop(self) -> SandboxInfo:
        """Ends its processes. Its files stay reachable."""
        return sandbox_info(self._sandbox.call("stop", {}))

    def resume(self) -> SandboxInfo:
        """Lets a paused or stopped sandbox run again."""
        return sandbox_info(self._sandbox.call("resume", {}))

    def _discard(self) -> None:
        with contextlib.suppress(SandboxGone):
            self.delete()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self._discard()

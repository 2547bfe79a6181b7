"""A server's snapshots, which need no sandbox."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from sandbank import _native, _streams
from sandbank._connection import ServerOptions, client
from sandbank._history_types import (
    AnySnapshot,
    Change,
    GcReport,
    Snapshot,
    VerifyReport,
    changes,
    reference,
    snapshot_info,
)
from sandbank._options import PaceOptions, encode_path, pace_options
from sandbank._readable_files import ReadableFiles
from sandbank._storage_types import DiskUsage, PruneReport, disk_usage, prune_report
from sandbank._streams import Readable, Writable
from sandbank._types import AnyPath, TransferReport, transfer_report

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from sandbank._async import AsyncSandbox
    from sandbank._sandbox import Sandbox

Comparable: TypeAlias = "AnySnapshot | Sandbox | AsyncSandbox"
"""A sandbox stands for its files as they are now."""


def comparable(given: Any) -> str:
    return str(given.id) if hasattr(given, "fork") else reference(given)


def compare_request(old: Comparable, new: Comparable, root: AnyPath | None) -> dict[str, object]:
    def side(given: Any) -> tuple[str, str]:
        return "sandbox" if hasattr(given, "fork") else "to", comparable(given)

    (_, older), (field, newer) = side(old), side(new)
    return {"from": older, field: newer, "root": None if root is None else encode_path(root)}


class Store:
    """The snapshots of a server. A snapshot's id or name serves wherever a `Snapshot` does."""

    def __init__(self, **server: Unpack[ServerOptions]) -> None:
        self._client = client(server)

    @classmethod
    def _of(cls, client: _native.Client) -> Store:
        store = cls.__new__(cls)
        store._client = client
        return store

    def get(self, snapshot: AnySnapshot) -> Snapshot:
        """Finds a snapshot. Of several with one name, it is the newest."""
        return snapshot_info(self._client.snapshot(reference(snapshot)))

    def list(self, *, sandbox: str | None = None, all: bool = False) -> builtins.list[Snapshot]:
        """Oldest first. `sandbox` keeps those of that id, and `all` adds the automatic ones."""
        replies = self._client.snapshots({"sandbox": sandbox, "all": all})
        return [snapshot_info(reply) for reply in replies]

    def name(self, snapshot: AnySnapshot, name: str) -> Snapshot:
        """Makes a snapshot of this name with the same files. The name serves as an `image`."""
        return snapshot_info(self._client.name_snapshot(reference(snapshot), name))

    def delete(self, snapshot: AnySnapshot) -> None:
        """Removes a snapshot. Its data stays until `gc`."""
        self._client.delete_snapshot(reference(snapshot))

    def files(self, snapshot: AnySnapshot) -> ReadableFiles:
        """The snapshot's files, with those of its image."""
        return ReadableFiles(self._client.snapshot_files(reference(snapshot)))

    def diff(
        self, snapshot: Comparable, other: Comparable, *, root: AnyPath = "/"
    ) -> builtins.list[Change]:
        """What changed under `root` from `snapshot` to `other`. Either may be a sandbox."""
        return changes(self._client.diff(compare_request(snapshot, other, root)))

    def patch(self, snapshot: Comparable, other: Comparable, root: AnyPath | None = None) -> str:
        """The same changes as a patch for `git apply`, with paths that start at `root`.

        The default is where the work was: /workspace, unless that is empty. Bytes that are not
        UTF-8 are kept as by `errors="surrogateescape"`.
        """
        patch = self._client.patch(compare_request(snapshot, other, root))
        return _streams.decode(patch, "utf-8", "surrogateescape")

    def export_tar(
        self,
        snapshot: AnySnapshot,
        into: Writable,
        *,
        path: AnyPath | None = None,
        compression: Literal["gzip", "zstd"] | None = None,
        **options: Unpack[PaceOptions],
    ) -> TransferReport:
        """Writes a snapshot to a binary file as a tar, which `import_tar` restores exactly.

        With `path`, it writes the content of that folder instead, as a plain tar.
        """
        request = {"path": None if path is None else encode_path(path), "compression": compression}
        push, pace = _streams.push_to_file(into), pace_options(options)
        reply = self._client.export_snapshot(reference(snapshot), request, push, pace)
        return transfer_report(reply)

    def import_tar(
        self, source: Readable, *, name: str | None = None, **options: Unpack[PaceOptions]
    ) -> Snapshot:
        """Makes a snapshot of an exported one, or of any other tar as its /workspace."""
        pull, pace = _streams.pull_from_file(source), pace_options(options)
        return snapshot_info(self._client.import_snapshot({"name": name}, pull, pace))

    def gc(self) -> GcReport:
        """Removes the automatic snapshots that are past retention, and data that nothing needs."""
        return GcReport(**self._client.gc())

    def prune(self) -> PruneReport:
        """Removes deleted sandboxes' automatic snapshots now, with all that only they needed."""
        return prune_report(self._client.prune())

    def purge(self, sandbox: str) -> PruneReport:
        """As `prune`, for the sandbox with this id. If it is not deleted yet, this deletes it."""
        return prune_report(self._client.prune(sandbox))

    def df(self) -> DiskUsage:
        """What each sandbox and volume, the store, layers and images take of the disk."""
        return disk_usage(self._client.disk_usage())

    def verify(self) -> VerifyReport:
        """Reads and checks the whole store. Damage is in the report, and raises nothing."""
        return VerifyReport(**self._client.verify())

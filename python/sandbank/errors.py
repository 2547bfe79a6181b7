"""Every failure that Sandbank reports. Each class also inherits the matching built-in."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any, ClassVar

from sandbank._types import _path

if TYPE_CHECKING:
    from sandbank._code import Execution
    from sandbank._types import CommandResult

_BY_CODE: dict[str, type[SandbankError]] = {}


class SandbankError(Exception):
    """The base of all others. Unless `partial` is set, the call that failed changed nothing."""

    code: ClassVar[str] = "internal"
    """The name of this failure in the HTTP API."""
    partial: bool = False
    """The call changed something before it failed; the message says what."""
    completed: int | None = None
    """From `files.batch`: how many files, counted from the first, were written."""
    result: CommandResult | None = None
    """From a command that was killed at its timeout, or whose changes could not be learnt."""
    execution: Execution | None = None
    """From code that was interrupted at its timeout."""
    _errno: ClassVar[int | None] = None

    def __init_subclass__(cls) -> None:
        _BY_CODE.setdefault(cls.code, cls)

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        error: BaseException = self
        if isinstance(error, OSError):
            error.errno, error.strerror = self._errno, message

    def __str__(self) -> str:
        return str(self.args[0])


_BY_CODE[SandbankError.code] = SandbankError


class NotFound(SandbankError, FileNotFoundError):
    """There is nothing at the path, or no such program, command, upload or snapshot."""

    code = "not_found"
    _errno = errno.ENOENT


class AlreadyExists(SandbankError, FileExistsError):
    """Something is already at the path."""

    code = "already_exists"
    _errno = errno.EEXIST


class PermissionDenied(SandbankError, PermissionError):
    """The kernel does not allow this user to do that."""

    code = "permission_denied"
    _errno = errno.EACCES


class OutsideRoots(PermissionDenied):
    """Once links are followed, the path is under none of the roots that the call named."""

    code = "outside_roots"


class ReadOnly(SandbankError, OSError):
    """The path is on a read-only mount, or under a read-only root."""

    code = "read_only"
    _errno = errno.EROFS


class IsADirectory(SandbankError, IsADirectoryError):
    """The call needs a file, and found a folder."""

    code = "is_a_directory"
    _errno = errno.EISDIR


class NotADirectory(SandbankError, NotADirectoryError):
    """The call needs a folder, and found something else."""

    code = "not_a_directory"
    _errno = errno.ENOTDIR


class NotEmpty(SandbankError, OSError):
    """The folder has content."""

    code = "not_empty"
    _errno = errno.ENOTEMPTY


class InvalidPath(SandbankError, OSError, ValueError):
    """The path is empty, too long, holds a NUL, or runs into a loop of links."""

    code = "invalid_path"
    _errno = errno.EINVAL


class NotAFile(InvalidPath):
    """The path is a FIFO, a socket or a device."""

    code = "not_a_file"


class CrossDevice(SandbankError, OSError):
    """A rename would cross from one mount to another."""

    code = "cross_device"
    _errno = errno.EXDEV


class Busy(SandbankError, OSError):
    """Something else is using the target. The same call may work later."""

    code = "busy"
    _errno = errno.EBUSY


class Conflict(SandbankError):
    """Both sides of an undo or a merge changed the same thing. Nothing was changed."""

    code = "conflict"
    paths: list[str]
    """The first 10,000, absolute."""


class VersionConflict(SandbankError):
    """The file does not have the version that the call named."""

    code = "version_conflict"
    current_version: str | None = None
    """The version now, or None if there is no file."""


class SizeMismatch(SandbankError, ValueError):
    """More or fewer bytes were written than `size` announced."""

    code = "size_mismatch"


class NoSpace(SandbankError, OSError):
    """The disk is full."""

    code = "no_space"
    _errno = errno.ENOSPC


class LimitExceeded(SandbankError):
    """The call went past a stated limit, which the message names."""

    code = "limit_exceeded"


class UnsafeArchive(SandbankError):
    """A member of the archive would land outside the target."""

    code = "unsafe_archive"


class Corrupt(SandbankError):
    """The data is damaged, or not in the format that it should have."""

    code = "corrupt"


class ChecksumMismatch(Corrupt):
    """The bytes that arrived do not have the checksum that the call named."""

    code = "checksum_mismatch"


class MountFailed(SandbankError):
    """A mount could not be made."""

    code = "mount_failed"


class BuildFailed(SandbankError):
    """A step of a build failed. The message has its line, and the end of its output."""

    code = "build_failed"
    snapshot: str | None = None
    """The files as the step left them, for `Sandbox.create(snapshot=)`. A failed FROM has none."""


class ServiceFailed(SandbankError):
    """A service ended, or ran out of time, before it was ready. The message has its output."""

    code = "service_failed"


class Timeout(SandbankError, TimeoutError):
    """Time ran out."""

    code = "timeout"
    _errno = errno.ETIMEDOUT


class Cancelled(SandbankError):
    """The operation was cancelled by something other than this caller."""

    code = "cancelled"


class OutcomeUnknown(SandbankError):
    """The reply was lost, and the server cannot say whether the call took effect."""

    code = "outcome_unknown"


class Unauthorized(SandbankError):
    """The API key is missing or wrong."""

    code = "unauthorized"


class SandboxGone(SandbankError):
    """The sandbox has been deleted, or never existed."""

    code = "sandbox_gone"


class NotRunning(SandbankError):
    """The call needs a running sandbox, and this one is paused or stopped."""

    code = "not_running"


class RolledBack(SandbankError):
    """The sandbox's node was lost, and it has resumed from the snapshot that the message names."""

    code = "rolled_back"


class InvalidArgument(SandbankError, ValueError):
    """An argument has a value that makes no sense."""

    code = "invalid_argument"


class Unsupported(SandbankError):
    """This server or machine cannot do what was asked."""

    code = "unsupported"


class Unavailable(SandbankError, ConnectionError):
    """The server cannot be reached, is stopping, or the connection to it broke."""

    code = "unavailable"
    _errno = errno.ENOTCONN


def _from_reply(fields: dict[str, Any]) -> SandbankError:
    error = _BY_CODE.get(fields.pop("code"), SandbankError)(fields.pop("message"))
    if "paths" in fields:
        fields["paths"] = [_path(path) for path in fields["paths"]]
    vars(error).update(fields)
    return error

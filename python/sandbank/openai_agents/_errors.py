"""Sandbank's errors, in the SDK's categories. Its own message is always the context's `reason`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from agents.sandbox import errors as sdk
from agents.sandbox.types import ExecResult

from sandbank import errors

log = logging.getLogger("sandbank.openai_agents")

_PASSING = (errors.Unavailable, errors.Busy, errors.Timeout)
_OUT_OF_REACH = (
    errors.Unavailable,
    errors.Timeout,
    errors.OutcomeUnknown,
    errors.Unauthorized,
    errors.SandboxGone,
    errors.NotRunning,
    errors.Cancelled,
)


def details(error: Exception) -> dict[str, object]:
    return {"reason": str(error), "code": getattr(error, "code", None)}


def retryable(error: Exception) -> bool | None:
    if not isinstance(error, errors.SandbankError) or type(error) is errors.SandbankError:
        return None
    return isinstance(error, _PASSING) and not error.partial


def is_out_of_reach(error: errors.SandbankError) -> bool:
    """Whether the fault lies on the way to the sandbox, and not in what was asked."""
    return isinstance(error, _OUT_OF_REACH) or type(error) is errors.SandbankError


def refusal(message: str) -> sdk.ConfigurationError:
    code = sdk.ErrorCode.SANDBOX_CONFIG_INVALID
    return sdk.ConfigurationError(message, code, "start", {}, retryable=False)


def transport_error(error: Exception, command: Sequence[str]) -> sdk.ExecTransportError:
    return sdk.ExecTransportError(
        command=command,
        message=str(error),
        context=details(error),
        cause=error,
        retryable=retryable(error),
    )


def start_error(error: errors.SandbankError, root: Path) -> sdk.WorkspaceStartError:
    # The SDK blanks errors when the manifest holds keys. Sandbank's messages never hold one.
    log.warning("A session could not start: %s", error)
    return sdk.WorkspaceStartError(
        path=root,
        message=f"failed to start session: {error}",
        context=details(error),
        cause=error,
        retryable=retryable(error),
    )


def stop_error(error: errors.SandbankError, root: Path) -> sdk.WorkspaceStopError:
    log.warning("A session could not stop: %s", error)
    context = details(error)
    return sdk.WorkspaceStopError(
        path=root, context=context, cause=error, retryable=retryable(error)
    )


@contextlib.contextmanager
def _confined(path: Path) -> Iterator[None]:
    try:
        yield
    except errors.OutsideRoots as error:
        context = {"detail": str(error)}
        raise sdk.InvalidManifestPathError(
            rel=path, reason="escape_root", context=context, cause=error
        ) from error
    except errors.ReadOnly as error:
        # A read-only mount has the same code.
        if "the request's root" not in str(error):
            raise
        raise sdk.WorkspaceArchiveWriteError(
            path=path,
            message=str(error),
            context={"reason": "read_only_extra_path_grant"},
            cause=error,
            retryable=False,
        ) from error


@contextlib.contextmanager
def reading(path: Path, *, may_be_missing: bool = True) -> Iterator[None]:
    try:
        with _confined(path):
            yield
    except (errors.SandbankError, OSError) as error:
        if may_be_missing and isinstance(error, errors.NotFound):
            raise sdk.WorkspaceReadNotFoundError(path=path, cause=error) from error
        raise sdk.WorkspaceArchiveReadError(
            path=path, context=details(error), cause=error, retryable=retryable(error)
        ) from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        with _confined(path):
            yield
    except (errors.SandbankError, OSError) as error:
        raise sdk.WorkspaceArchiveWriteError(
            path=path,
            message=str(error),
            context=details(error),
            cause=error,
            retryable=retryable(error),
        ) from error


@contextlib.contextmanager
def in_place_of(program: str, *paths: Path) -> Iterator[None]:
    """For a call that other providers make by running `program`, and whose errors callers catch."""
    command = [program, *(path.as_posix() for path in paths)]
    try:
        with _confined(paths[-1]):
            yield
    except errors.SandbankError as error:
        if is_out_of_reach(error):
            raise transport_error(error, command) from error
        result = failed_run(error, 1)
        raise sdk.ExecNonZeroError(
            result, command=command, context=details(error), cause=error
        ) from error


def failed_run(error: Exception, exit_code: int) -> ExecResult:
    return ExecResult(stdout=b"", stderr=f"{error}\n".encode(errors="replace"), exit_code=exit_code)

"""Commands that the session runs to their end."""

from __future__ import annotations

import contextlib
from pathlib import Path

from agents.sandbox._mount_security import redact_mount_error_data
from agents.sandbox.errors import ExecTimeoutError, WorkspaceRootNotFoundError
from agents.sandbox.types import ExecResult, User

from sandbank import errors
from sandbank._commands import CommandOptions
from sandbank.openai_agents._base import SessionBase
from sandbank.openai_agents._errors import failed_run, is_out_of_reach, refusal, transport_error

_SHORTEST_TIMEOUT = 0.001
# A shell's exit codes.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def omission(count: int) -> bytes:
    return f"\n[{count} bytes of output are left out]\n".encode()


class CommandCalls(SessionBase):
    @redact_mount_error_data
    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        # The server starts it as the user, so it needs none of the SDK's `sudo`.
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        options = await self._command_options(user, timeout)
        try:
            result = await self.sandbox.run(argv, **options)
        except errors.SandbankError as error:
            if isinstance(error, errors.Timeout) and error.result is not None:
                context = {"stdout": error.result.stdout, "stderr": error.result.stderr}
                raise ExecTimeoutError(
                    command=argv, timeout_s=timeout, context=context, cause=error
                ) from error
            if is_out_of_reach(error):
                failure = transport_error(error, argv)
                # The command may have run.
                failure.retryable = failure.retryable and None
                raise failure from error
            return await self._not_started(error)
        stderr = result.stderr_bytes + (omission(result.dropped) if result.truncated else b"")
        return ExecResult(stdout=result.stdout_bytes, stderr=stderr, exit_code=result.exit_code)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    async def _command_options(
        self, user: str | User | None, timeout: float | None
    ) -> CommandOptions:
        return {
            "cwd": self._root,
            # Sent with each command, so that the server stores no secret of the environment.
            "env": await self.state.manifest.environment.resolve(),
            "user": self._user_name(user),
            "timeout": None if timeout is None else max(timeout, _SHORTEST_TIMEOUT),
        }

    async def _not_started(self, error: errors.SandbankError) -> ExecResult:
        """What a shell would have said. A model can mend that, where an exception ends its run."""
        if isinstance(error, errors.Unsupported):
            raise refusal(str(error)) from error
        if not isinstance(error, errors.NotFound):
            return failed_run(error, _CANNOT_RUN)
        with contextlib.suppress(errors.SandbankError):
            if not await self.sandbox.files.exists(self._root, follow_symlinks=True):
                raise WorkspaceRootNotFoundError(path=self._root, cause=error) from error
        return failed_run(error, _NOT_FOUND)

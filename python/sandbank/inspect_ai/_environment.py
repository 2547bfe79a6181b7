"""The class that Inspect calls."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from sandbank import errors
from sandbank._async import AsyncSandbox
from sandbank.inspect_ai import _sandboxes
from sandbank.inspect_ai._config import SandbankConfig
from sandbank.inspect_ai._plans import needs_metadata, plans_of


@contextlib.contextmanager
def _inspects_errors(user: str | None) -> Iterator[None]:
    try:
        yield
    except (errors.SandboxGone, errors.NotRunning, errors.Unavailable) as error:
        raise SandboxUnavailableError(str(error)) from error
    except (errors.InvalidArgument, errors.Unsupported) as error:
        is_unknown = any(f"has no {kind} called" in str(error) for kind in ("user", "group"))
        if user is not None and (is_unknown or isinstance(error, errors.Unsupported)):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise


@sandboxenv(name="sandbank")
class SandbankSandboxEnvironment(SandboxEnvironment):
    """One sandbox of one sample."""

    sandbox: AsyncSandbox
    """For snapshots, diffs and all else that Inspect has no call for."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        stems, endings = ("compose", "docker-compose"), ("yaml", "yml")
        return [*(f"{stem}.{ending}" for stem in stems for ending in endings), "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandbankConfig:
        return SandbankConfig.model_validate(config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        # Otherwise each sample may name another image, so the first to need one gets it.
        if not needs_metadata(config):
            for plan in plans_of(config, {}).values():
                await _sandboxes.image_for(plan.config, afresh=True)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sample = metadata.get("__sample_id__", "")
        made = await _sandboxes.create(plans_of(config, metadata), task_name, sample)
        return {name: cls(box) for name, box in made.items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        await _sandboxes.delete(one.as_type(cls).sandbox for one in environments.values())

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        await _sandboxes.end_run(cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        await _sandboxes.delete_kept(id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        try:
            with _inspects_errors(user):
                ran = await self.sandbox.run(
                    cmd,
                    stdin=input,
                    cwd=cwd,
                    env=env,
                    user=user or None,
                    timeout=timeout or None,
                    max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                )
        except errors.Timeout as error:
            if error.result is None:
                raise SandboxTimeoutError(str(error), reason="no_response") from error
            said = error.result.stdout + error.result.stderr
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, said or None, reason="command") from error
        # A model can cause these, so they must not end its sample. The codes are a shell's.
        except errors.NotFound as error:
            return ExecResult(False, 127, "", f"{error}\n")
        except (errors.NotADirectory, errors.InvalidArgument, errors.LimitExceeded) as error:
            return ExecResult(False, 126, "", f"{error}\n")
        if ran.dropped:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, ran.stdout + ran.stderr)
        return ExecResult(ran.exit_code == 0, ran.exit_code, ran.stdout, ran.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _inspects_errors(user):
            await self.sandbox.files.write(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _inspects_errors(user):
            data = await self.sandbox.files.read(file, encoding=None, length=limit + 1, user=user)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["sandbank", "shell", *(["--user", user] if user else []), self.sandbox.id]
        return SandboxConnection(type="sandbank", command=shlex.join(command))

    def default_polling_interval(self) -> float:
        return 0.2

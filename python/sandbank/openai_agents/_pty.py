"""Commands that outlast a call, with or without a terminal.

The server keeps their output between polls, so nothing runs here in the background.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from agents.sandbox.errors import ExecTimeoutError, PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_output import collect_pty_output
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.types import User

from sandbank import errors
from sandbank._async import AsyncCommand
from sandbank.openai_agents._commands import CommandCalls, omission
from sandbank.openai_agents._errors import is_out_of_reach, transport_error

_MAX_UPDATE_BYTES = 8 << 20
_SEND_SECONDS = pty_types.PTY_YIELD_TIME_MS_MAX / 1000


@dataclass
class _Process:
    id: int
    command: AsyncCommand
    argv: list[str]
    tty: bool
    last_used: float = field(default_factory=time.monotonic)
    exit_code: int | None = None
    offset: int = 0
    unreported: deque[bytes] = field(default_factory=deque)
    omitted: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def follow(self) -> None:
        """Reads to the command's end. Cancelling this loses no output."""
        held = sum(map(len, self.unreported))
        try:
            async with self.command.output(offset=self.offset) as output:
                async for piece in output:
                    self.omitted += output.offset - self.offset - len(piece.data)
                    self.offset, held = output.offset, held + len(piece.data)
                    self.unreported.append(piece.data)
                    while held > _MAX_UPDATE_BYTES:
                        oldest = len(self.unreported.popleft())
                        self.omitted, held = self.omitted + oldest, held - oldest
            self.exit_code = (await self.command.info()).exit_code
        except errors.NotFound as error:
            raise PtySessionNotFoundError(session_id=self.id, cause=error) from error
        except errors.SandbankError as error:
            raise transport_error(error, self.argv) from error

    async def send(self, text: str) -> None:
        try:
            await asyncio.wait_for(self.command.send(text), _SEND_SECONDS)
        except errors.SandbankError as error:
            # Otherwise it has ended or closed its terminal, which the update shows.
            if is_out_of_reach(error):
                raise transport_error(error, self.argv) from error
        except asyncio.TimeoutError as error:
            raise ExecTimeoutError(command=self.argv, timeout_s=_SEND_SECONDS) from error

    async def update(self, wait_ms: int, max_output_tokens: int | None) -> PtyExecUpdate:
        async with self.turn:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.follow(), wait_ms / 1000)
            if self.omitted:
                self.unreported.appendleft(omission(self.omitted))
            self.omitted, self.last_used = 0, time.monotonic()
            output, token_count, has_ended = await collect_pty_output(
                output_chunks=self.unreported,
                output_lock=asyncio.Lock(),
                output_notify=asyncio.Event(),
                is_done=lambda: self.exit_code is not None,
                yield_time_ms=0,
                max_output_tokens=max_output_tokens,
            )
        return PtyExecUpdate(None if has_ended else self.id, output, self.exit_code, token_count)


class PtyCalls(CommandCalls):
    @functools.cached_property
    def _processes(self) -> dict[int, _Process]:
        return {}

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        options = await self._command_options(user, timeout)
        options["pty"] = tty
        try:
            await self._make_room()
            started = await self.sandbox.start(argv, **options)
        except errors.SandbankError as error:
            if is_out_of_reach(error):
                failure = transport_error(error, argv)
                failure.context["retry_safe"] = failure.retryable is True
                raise failure from error
            result = await self._not_started(error)
            return PtyExecUpdate(None, result.stderr, result.exit_code, None)
        id = pty_types.allocate_pty_process_id(set(self._processes))
        process = self._processes[id] = _Process(id, started, argv, tty)
        wait_ms = 10_000 if yield_time_s is None else int(yield_time_s * 1000)
        try:
            wait_ms = pty_types.clamp_pty_yield_time_ms(wait_ms)
            return await self._update(process, wait_ms, max_output_tokens)
        except BaseException:
            # Nobody has learnt its id.
            await self._terminate(id)
            raise

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        process = self._resolve_pty_session_entry(
            pty_processes=self._processes, session_id=session_id
        )
        if chars and not process.tty:
            # The SDK's tool knows this text.
            raise RuntimeError("stdin is not available for this process")
        if chars:
            await process.send(chars)
        wait_ms = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int((yield_time_s or 0) * 1000), input_empty=not chars
        )
        return await self._update(process, wait_ms, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await asyncio.gather(*map(self._terminate, list(self._processes)))

    async def _update(self, process: _Process, wait_ms: int, tokens: int | None) -> PtyExecUpdate:
        update = await process.update(wait_ms, tokens)
        if update.process_id is None:
            self._processes.pop(process.id, None)
        return update

    async def _terminate(self, id: int) -> None:
        if (process := self._processes.pop(id, None)) is not None:
            # If it is out of reach now, it ends when the sandbox stops.
            with contextlib.suppress(errors.SandbankError):
                await process.command.kill()

    async def _make_room(self) -> None:
        if len(self._processes) < pty_types.PTY_PROCESSES_MAX:
            return
        running = {info.id for info in await self.sandbox.commands() if info.exit_code is None}
        known = self._processes.values()
        facts = [(one.id, one.last_used, one.command.id not in running) for one in known]
        if (id := pty_types.process_id_to_prune_from_meta(facts)) is not None:
            await self._terminate(id)

"""Changes to files, as they happen."""

from __future__ import annotations

from sandbank import _native
from sandbank._types import FileEvent, file_event


class Watch:
    """An iterator of events. It ends when it is closed, or when the watched folder is gone."""

    cursor: str
    """Pass this to a new watch to receive all that this one has not yet given."""

    def __init__(self, watch: _native.Watch) -> None:
        self._watch = watch
        self.cursor = watch.first_cursor

    def next(self, *, timeout: float | None = None) -> FileEvent | None:
        """The next event, or None once the watch has ended. `Timeout` leaves it usable."""
        reply = self._watch.next(timeout)
        if reply is None:
            return None
        event = file_event(reply)
        self.cursor = event.cursor
        return event

    def close(self) -> None:
        """Ends the watch, even for another thread that is waiting on it."""
        self._watch.close()

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> FileEvent:
        event = self.next()
        if event is None:
            raise StopIteration
        return event

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

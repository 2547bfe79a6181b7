"""The table."""

import os
import platform

from bench.measure import Row

COLUMNS = "{:<38}{:>12}{:>12}  {:<16}{:>7}  {:<13}{}"
HEADING = COLUMNS.format("work", "sandbank", "peer", "", "ratio", "target", "").rstrip()


def machine() -> str:
    return (
        f"Linux {platform.release()}, {len(os.sched_getaffinity(0))} cores, "
        f"load {os.getloadavg()[0]:.2f}, Python {platform.python_version()}"
    )


def line(row: Row) -> str:
    def figure(value: float | None) -> str:
        return "-" if value is None else f"{value:.{2 if abs(value) < 100 else 0}f} {row.unit}"

    ratio = "-" if row.ratio is None else f"{row.ratio:.3g}x"
    verdict = {True: "met", False: "MISSED", None: ""}[row.met]
    cells = [figure(row.sandbank), figure(row.peer), row.peer_name or "", ratio, row.target]
    return COLUMNS.format(row.name, *cells, verdict).rstrip()

"""The table."""

import os
import platform
from pathlib import Path

from bench.measure import Row

COLUMNS = "{:<38}{:>12}{:>12}  {:<16}{:>7}  {:<13}{}"
HEADING = COLUMNS.format("work", "sandbank", "peer", "", "ratio", "target", "").rstrip()


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return (
        f"Linux {platform.release()}, {len(os.sched_getaffinity(0))} cores of "
        f"{next(models, platform.machine())}, {gib:.0f} GiB, "
        f"load {os.getloadavg()[0]:.2f}, Python {platform.python_version()}"
    )


def line(row: Row) -> str:
    def figure(value: float | None) -> str:
        return "-" if value is None else f"{value:.{2 if abs(value) < 100 else 0}f} {row.unit}"

    ratio = "-" if row.ratio is None else f"{row.ratio:.3g}x"
    verdict = {True: "met", False: "MISSED", None: ""}[row.met]
    cells = [figure(row.sandbank), figure(row.peer), row.peer_name or "", ratio, row.target]
    return COLUMNS.format(row.name, *cells, verdict).rstrip()


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def ratio_text(row: Row) -> str:
    """A peer that was cut off would have taken longer."""
    is_bound = (row.peer_name or "").endswith("cut off")
    return "" if row.ratio is None else "<" * is_bound + three_digits(row.ratio)

"""Times Sandbank against its peers. `bench/run --help` says how."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
WORK = REPOSITORY / "bench" / ".work"
MIB = 1 << 20


class BenchError(Exception):
    """Something that keeps a benchmark from giving a true figure."""

"""What a run measured, and its form as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from bench import BenchError
from bench.measure import Row

VERSION = 1


@dataclass(frozen=True)
class Results:
    machine: str
    quick: bool
    groups: dict[str, list[Row]] = field(default_factory=dict)

    def to_json(self) -> str:
        rows = [{"group": name, **asdict(row)} for name, own in self.groups.items() for row in own]
        whole = {"version": VERSION, "machine": self.machine, "quick": self.quick, "rows": rows}
        return json.dumps(whole, indent=2)

    @staticmethod
    def read(path: Path) -> Results:
        try:
            whole = json.loads(path.read_bytes())
            if (version := whole.get("version", VERSION)) > VERSION:
                raise BenchError(f"{path} has version {version}; this reads up to {VERSION}")
            results = Results(whole["machine"], whole["quick"])
            for row in whole["rows"]:
                # The first release named no groups.
                results.groups.setdefault(row.pop("group", path.stem), []).append(Row(**row))
        except OSError as error:
            raise BenchError(f"cannot read {path}: {error.strerror}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BenchError(f"{path} is not the JSON of bench/run: {error!r}") from error
        return results

"""The command line."""

import argparse
import dataclasses
import json
import signal
import subprocess
import sys

from bench import BenchError, prepare, report
from bench.context import open_bench
from bench.groups import GROUPS
from bench.measure import Row


def parse_arguments() -> argparse.Namespace:
    groups = "\n".join(f"  {name:12}{group.summary}" for name, group in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description="Times Sandbank and a peer in turn. Exits with 1 if a target is missed.",
        epilog=f"groups:\n{groups}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="groups to run (default: all)")
    for flag, text in [
        ("--installed", "use this Python's sandbank instead of building the checkout"),
        ("--quick", "tiny sizes and few rounds, to check the setup; judges no target"),
        ("--peers-only", "time the peers alone; needs no sandbank"),
        ("--json", "print the rows, with every sample, as JSON"),
    ]:
        parser.add_argument(flag, action="store_true", help=text)
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in GROUPS:
            parser.error(f"there is no group {name!r}; choose from {', '.join(GROUPS)}")
    return arguments


def run(arguments: argparse.Namespace) -> int:
    groups = [GROUPS[name] for name in arguments.names or GROUPS]
    prepare.require_programs({program for group in groups for program in group.programs})
    if not (arguments.installed or arguments.peers_only):
        prepare.restart_in_own_venv({package for group in groups for package in group.packages})
    machine = report.machine()
    if not arguments.json:
        print(machine, report.HEADING, sep="\n")
    rows: list[Row] = []
    for group in groups:
        with open_bench(quick=arguments.quick, peers_only=arguments.peers_only) as bench:
            for row in group.run(bench):
                rows.append(dataclasses.replace(row, met=None) if arguments.quick else row)
                if not arguments.json:
                    print(report.line(rows[-1]), flush=True)
    if arguments.json:
        listed = [dataclasses.asdict(row) for row in rows]
        print(json.dumps({"machine": machine, "quick": arguments.quick, "rows": listed}, indent=2))
    return 1 if any(row.met is False for row in rows) else 0


def main() -> int:
    # Unwinding stops the servers and removes gigabytes of scratch files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return run(parse_arguments())
    except (BenchError, subprocess.CalledProcessError) as error:
        print(f"bench/run: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

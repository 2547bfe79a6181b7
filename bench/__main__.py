"""The command line."""

import argparse
import dataclasses
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from urllib.parse import urlsplit

from bench import BenchError, prepare, report
from bench.context import E2bServer, open_bench
from bench.groups import GROUPS
from bench.results import Results


def url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise argparse.ArgumentTypeError(f"{text!r} is not an http or https URL")
    return text.rstrip("/")


def file_to_write(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path


def parse_arguments() -> argparse.Namespace:
    groups = "\n".join(f"  {name:14}{group.summary}" for name, group in GROUPS.items())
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
    text = "also write that JSON to a file, after each group"
    parser.add_argument("--save", metavar="FILE", type=file_to_write, help=text)
    e2b = parser.add_argument_group("a peer for the e2b group, with its key in E2B_API_KEY")
    e2b.add_argument("--e2b-url", metavar="URL", type=url, help="an E2B-compatible server's API")
    text = "where it takes calls to sandboxes (default: the same)"
    e2b.add_argument("--e2b-sandbox-url", metavar="URL", type=url, help=text)
    e2b.add_argument("--e2b-template", metavar="NAME", help="its template (default: base)")
    arguments = parser.parse_args()
    if (arguments.e2b_sandbox_url or arguments.e2b_template) and not arguments.e2b_url:
        parser.error("--e2b-sandbox-url and --e2b-template need --e2b-url")
    if arguments.e2b_url and "e2b" not in (arguments.names or GROUPS):
        parser.error("--e2b-url is for the group e2b")
    for name in arguments.names:
        if name not in GROUPS:
            parser.error(f"there is no group {name!r}; choose from {', '.join(GROUPS)}")
    return arguments


def e2b_peer(arguments: argparse.Namespace) -> E2bServer | None:
    if not arguments.e2b_url:
        return None
    if not (key := os.environ.get("E2B_API_KEY")):
        raise BenchError("--e2b-url needs that server's key in E2B_API_KEY")
    sandbox_url = arguments.e2b_sandbox_url or arguments.e2b_url
    return E2bServer(arguments.e2b_url, sandbox_url, key, arguments.e2b_template)


def run(arguments: argparse.Namespace) -> int:
    groups = {name: GROUPS[name] for name in arguments.names or GROUPS}
    quick, peer = arguments.quick, e2b_peer(arguments)
    prepare.require_programs({name for group in groups.values() for name in group.programs})
    packages = {name for group in groups.values() for name in group.packages}
    if not (arguments.installed or arguments.peers_only):
        prepare.restart_in_own_venv(packages)
    if peer or not arguments.peers_only:
        prepare.require_packages(packages)
    results = Results(report.machine(), quick)
    if not arguments.json:
        print(results.machine, report.HEADING, sep="\n")
    failed = []
    for name, group in groups.items():
        rows = results.groups[name] = []
        try:
            with open_bench(quick=quick, peers_only=arguments.peers_only, e2b_peer=peer) as bench:
                for row in group.run(bench):
                    rows.append(dataclasses.replace(row, met=None) if quick else row)
                    if not arguments.json:
                        print(report.line(rows[-1]), flush=True)
        except Exception as error:  # The groups share nothing, so the others still count.
            failed.append(name)
            if not isinstance(error, BenchError | subprocess.CalledProcessError):
                traceback.print_exc()
            print(f"bench/run: {name}: {error}", file=sys.stderr)
        if arguments.save:
            arguments.save.write_text(results.to_json() + "\n")
    if arguments.json:
        print(results.to_json())
    if failed:
        raise BenchError(f"these groups did not finish: {' '.join(failed)}")
    return 1 if any(row.met is False for rows in results.groups.values() for row in rows) else 0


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

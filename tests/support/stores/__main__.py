"""For Rust's tests: starts a store behind a `Faults`, prints one line of JSON, and ends with stdin.

python3 tests/support/stores minio|azurite|google|box
"""

import contextlib
import importlib
import json
import sys
import tempfile
import types
from pathlib import Path

# The package's own __init__ needs the SDK, which may not be built yet.
sys.modules["support"] = types.ModuleType("support")
sys.modules["support"].__path__ = [str(Path(__file__).parents[1])]

with contextlib.ExitStack() as stack:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandbank-store-")))
    store = importlib.import_module(f"support.stores.{sys.argv[1]}").Store(folder)
    stack.callback(store.close)
    faults = importlib.import_module("support.stores.faults").Faults(store.port)
    stack.callback(faults.close)
    print(json.dumps({"url": faults.url, "sources": store.sources(faults.url)}), flush=True)
    sys.stdin.read()

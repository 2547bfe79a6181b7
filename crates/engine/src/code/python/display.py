"""Runs inside an IPython kernel, and adds forms to its results: tables, charts and JSON.

It imports none of the libraries that it describes, so they cost nothing until the code uses them.
"""

from __future__ import annotations

import datetime
import importlib.util
import math
import os
import site
import sys
from typing import Any, Callable

from IPython import get_ipython
from IPython.core.formatters import BaseFormatter, JSONFormatter
from IPython.display import display

MAX_TABLE_CELLS = 2_000_000


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def plain(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    """The value in JSON's types. `otherwise` stands in for what has none."""
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic"):
        value = (value.astype("datetime64[us]") if value.dtype.kind == "M" else value).tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item, otherwise) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item, otherwise) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    return otherwise(value)


def refuse(value: object) -> None:
    raise TypeError


class Json(JSONFormatter):  # type: ignore[misc]
    def __call__(self, value: object) -> Any:
        try:
            if isinstance(value, (list, dict)):
                return plain(value, refuse)
        except (TypeError, RecursionError):
            pass
        return super().__call__(value)


class Table(BaseFormatter):  # type: ignore[misc]
    def __call__(self, value: Any) -> Any:
        if not is_a(value, "pandas", "DataFrame") or value.size > MAX_TABLE_CELLS:
            return None
        return {str(name): plain(column.tolist(), str) for name, column in value.items()}


class Chart(BaseFormatter):  # type: ignore[misc]
    describe: Callable[[Any], Any]

    def __call__(self, value: object) -> Any:
        if not is_a(value, "matplotlib.figure", "Figure"):
            return None
        try:
            return plain(self.describe(value), str)
        except Exception:
            # The picture must arrive, whatever is in it.
            return None


class PillowHook:
    """Has pictures displayed, where Pillow would look for a screen to show them on."""

    def __init__(self, shows_saved: bool) -> None:
        self._shows_saved = shows_saved

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "PIL.Image":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_patch(module: Any) -> None:
            load(module)
            self.patch(module.Image)

        spec.loader.exec_module = load_and_patch
        return spec

    def patch(self, kind: Any) -> None:
        save = kind.save

        def save_and_show(image: Any, fp: Any, *args: Any, **options: Any) -> None:
            save(image, fp, *args, **options)
            if isinstance(fp, (str, os.PathLike)):
                display(image)

        kind.show = lambda image, *_, **__: display(image)
        if self._shows_saved:
            kind.save = save_and_show


def install(describe_figure: Callable[[Any], Any], *, shows_saved_images: bool) -> None:
    shell = get_ipython()
    formatters, chart = shell.display_formatter.formatters, Chart()
    chart.describe = describe_figure
    formatters.update({"application/json": Json(), "e2b/data": Table(), "e2b/chart": chart})
    formatters["text/plain"].max_seq_length = 0
    # IPython's own would let the code go on, and end the kernel during the next run.
    shell.user_ns.update(exit=sys.exit, quit=sys.exit)
    hook = PillowHook(shows_saved_images)
    if "PIL.Image" in sys.modules:
        hook.patch(sys.modules["PIL.Image"].Image)
    else:
        sys.meta_path.insert(0, hook)

    # Python passes over the user's packages if their folder was missing at its start, as it is
    # before the first `pip install`.
    packages = site.getusersitepackages()
    if site.ENABLE_USER_SITE and packages not in sys.path:
        sys.path.append(packages)
        shell.events.register("pre_execute", lambda: sys.path_importer_cache.pop(packages, None))

"""Runs inside an IPython kernel, and reads a Matplotlib figure as the data of E2B's charts."""

from __future__ import annotations

import re
from typing import Any


def describe_figure(figure: Any) -> dict[str, Any] | None:
    axes = figure.get_axes()
    if not any(one.has_data() for one in axes):
        return None
    if len(axes) == 1:
        return describe_axes(axes[0])
    title = figure._suptitle.get_text() if figure._suptitle else ""
    return {"type": "superchart", "title": title, "elements": list(map(describe_axes, axes))}


def describe_axes(axes: Any) -> dict[str, Any]:
    from matplotlib.collections import PathCollection
    from matplotlib.patches import PathPatch, Rectangle, Shadow, Wedge

    lines = [line for line in axes.lines if not is_rule(line)]
    patches = [patch for patch in axes.patches if not isinstance(patch, Shadow)]
    shapes = [*patches, *axes.collections, *axes.images]

    def has_only(kind: type) -> bool:
        return all(isinstance(shape, kind) for shape in shapes)

    chart: dict[str, Any] = {"type": "unknown", "elements": []}
    if has_only(PathPatch) and (boxes := box_elements(axes)):
        chart = {"type": "box_and_whisker", **boxes}
    elif not shapes:
        series = [(name_of(line, "Line"), zip(*line.get_data())) for line in lines]
        chart = {"type": "line", **point_elements(axes, series)}
    elif not lines and has_only(PathCollection):
        series = [(one.get_label(), one.get_offsets().tolist()) for one in shapes]
        chart = {"type": "scatter", **point_elements(axes, series)}
    elif not lines and has_only(Wedge):
        chart = {"type": "pie", "elements": list(map(slice_of, shapes))}
    elif not lines and has_only(Rectangle):
        chart = {"type": "bar", **bar_elements(axes)}
    return {"title": axes.get_title() or None, **chart}


def is_rule(line: Any) -> bool:
    """Whether it is one level or upright stroke, such as a threshold."""
    x, y = map(list, line.get_data())
    return len(x) == 2 and bool(x[0] == x[1] or y[0] == y[1])


def name_of(artist: Any, kind: str) -> str:
    return re.sub(r"^_[a-z]+(\d+)$", rf"{kind} \1", artist.get_label() or "")


def axis_labels(x: Any, y: Any) -> dict[str, Any]:
    fields = {}
    for name, axis in [("x", x), ("y", y)]:
        label = axis.get_label_text()
        unit = re.search(r"(?<=\s\()[^)]*(?=\))|(?<=\[)[^]]*(?=\])", label)
        fields.update({f"{name}_label": label or None, f"{name}_unit": unit and unit[0]})
    return fields


def point_elements(axes: Any, series: list[tuple[str, Any]]) -> dict[str, Any]:
    from matplotlib.dates import num2date

    fields = axis_labels(axes.xaxis, axes.yaxis)
    for name, axis in [("x", axes.xaxis), ("y", axes.yaxis)]:
        ticks: list[Any] = [float(tick) for tick in axis.get_ticklocs()]
        labels = [label.get_text() for label in axis.get_ticklabels()]
        converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
        scale = axis.get_scale()
        if type(converter).__module__ == "matplotlib.dates" or "Datetime" in str(type(converter)):
            scale, ticks = "datetime", [num2date(tick).isoformat() for tick in ticks]
        elif scale == "linear" and is_categorical(ticks, labels):
            scale = "categorical"
        fields.update(
            {f"{name}_ticks": ticks, f"{name}_tick_labels": labels, f"{name}_scale": scale}
        )
    fields["elements"] = [
        {"label": label, "points": [[coordinate(x), coordinate(y)] for x, y in points]}
        for label, points in series
    ]
    return fields


def is_categorical(ticks: list[float], labels: list[str]) -> bool:
    places = enumerate(zip(ticks, labels))
    return bool(ticks) and all(tick == at and label != str(at) for at, (tick, label) in places)


def coordinate(value: Any) -> Any:
    if type(value).__name__ == "datetime64":
        return str(value.astype("datetime64[s]"))
    is_number = hasattr(value, "__float__") and not isinstance(value, str)
    return float(value) if is_number else value


def slice_of(wedge: Any) -> dict[str, Any]:
    angle = round(abs(float(wedge.theta2) - float(wedge.theta1)), 4)
    return {"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)}


def labeller(axis: Any) -> Any:
    """Gives what a bar or a box at a place on the axis is called."""
    labels = {at: it.get_text() for at, it in zip(axis.get_ticklocs(), axis.get_ticklabels())}
    are_names = type(axis.get_major_locator()).__name__ in ("StrCategoryLocator", "FixedLocator")
    if are_names and labels:
        return lambda place: labels[min(labels, key=lambda at: abs(at - place))]
    return lambda place: f"{place:g}"


def bar_elements(axes: Any) -> dict[str, Any]:
    groups = [group for group in axes.containers if hasattr(group, "patches")]
    is_level = any(getattr(group, "orientation", None) == "horizontal" for group in groups)
    names, values = (axes.yaxis, axes.xaxis) if is_level else (axes.xaxis, axes.yaxis)
    label_at, elements = labeller(names), []
    for group in groups:
        for bar in group.patches:
            (x, y), width, height = bar.get_xy(), bar.get_width(), bar.get_height()
            place, value = (y + height / 2, width) if is_level else (x + width / 2, height)
            label = label_at(place)
            elements.append(
                {"label": label, "group": name_of(group, "Group"), "value": float(value)}
            )
    return {**axis_labels(names, values), "elements": elements}


def box_elements(axes: Any) -> dict[str, Any] | None:
    """`boxplot` draws each box in turn: its outline, two whiskers, two caps, the median, then any
    mean, and the outliers. The outline is a patch or a line."""
    strokes = [line.get_xydata().tolist() for line in axes.lines]
    starts = [at for at in range(len(strokes) - 4) if is_box(strokes[at : at + 5])]
    if not starts:
        return None
    (x, _), (other_x, _) = strokes[starts[0] + 2]
    across, along = (1, 0) if x == other_x else (0, 1)
    names, values = (axes.xaxis, axes.yaxis)[across], (axes.xaxis, axes.yaxis)[along]
    label_at, boxes = labeller(names), {}
    for start, end in zip(starts, [*starts[1:], len(strokes)]):
        lower, upper, _, _, median = strokes[start : start + 5]
        marks = [at for at in range(start + 5, end) if axes.lines[at].get_linestyle() == "None"]
        box = {"label": label_at(lower[0][across]), "median": median[0][along]}
        box.update(first_quartile=lower[0][along], min=lower[1][along])
        box.update(third_quartile=upper[0][along], max=upper[1][along])
        box["outliers"] = [point[along] for at in marks[-1:] for point in strokes[at]]
        # A box that is drawn again, as to colour it, is still one box.
        boxes[repr([lower, upper, median[0][along]])] = box
    return {**axis_labels(names, values), "elements": list(boxes.values())}


def is_box(strokes: list[Any]) -> bool:
    """Whether these are two whiskers, the caps at their ends, and a median."""
    if any(len(stroke) != 2 for stroke in strokes):
        return False
    lower, upper, bottom, top, _ = strokes
    return any(
        lower[0][1 - along] == lower[1][1 - along] == upper[0][1 - along]
        and bottom[0][along] == bottom[1][along] == lower[1][along]
        and top[0][along] == top[1][along] == upper[1][along]
        for along in (0, 1)
    )

"""Tables as text, JSON, CSV, Markdown and LaTeX. A user's label stays text in each."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from bdqn_jax.reports.curves import require_choice

Row = dict[str, Any]

_INTERVALS = "Intervals are 95% stratified percentile-bootstrap intervals."
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def comparison(result: Row, kind: str) -> str:
    """The result of `compare`."""
    require_choice("format", kind, _WRITERS)
    return _WRITERS[kind](result)


def table(rows: Sequence[Row]) -> str:
    """Aligned columns, without those that are empty throughout."""
    every = dict.fromkeys(name for row in rows for name in row)
    names = [name for name in every if any(row.get(name) is not None for row in rows)]
    lines = [[name.replace("_", " ") for name in names]]
    lines += [[_cell(row.get(name)) for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths, strict=True)) for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_cell, value))}]"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if value is None:
        return "-"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def _caption(result: Row) -> str:
    return f"Interquartile means over seeds of the {result['score']['description']}. {_INTERVALS}"


def _text(result: Row) -> str:
    parts = [table(result[name]) for name in ("tasks", "overall", "improvement") if result[name]]
    return "\n\n".join([*parts, _cell(_caption(result))])


def _csv(result: Row) -> str:
    """A spreadsheet would take a text that begins with one of =+-@ for a formula."""

    def inert(value: Any) -> Any:
        return re.sub(r"^(?=\s*[=+\-@])", "'", _cell(value)) if isinstance(value, str) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(result["tasks"]):
        flat = {name: value for name, value in row.items() if name != "interval"}
        flat |= zip(("low", "high"), row["interval"] or (None, None), strict=True)
        writer.writerows([[*flat]] * (not number) + [[*map(inert, flat.values())]])
    return text.getvalue().rstrip("\n")


def _by_label(
    result: Row, escaped: Callable[[str], str], shown: Callable[[Any], str]
) -> list[list[str]]:
    """A row for each label and a column for each task, under a header."""

    def entry(row: Row | None, column: str) -> str:
        if row is None:
            return ""
        text = "not reached" if row[column] is None else shown(row[column])
        if row["interval"] and row[column] is not None:
            text += " [{}, {}]".format(
                *("never" if x is None else shown(x) for x in row["interval"])
            )
        return text + (f" ({row['reached']}/{row['seeds']})" if "reached" in row else "")

    rows = {(row["label"], row["task"]): row for row in result["tasks"]}
    labels, tasks = (dict.fromkeys(each) for each in zip(*rows, strict=True))
    overall = {row["label"]: row for row in result["overall"] if len(tasks) > 1}
    lines = [["", *(escaped(_cell(task)) for task in tasks), *["Normalised"] * (len(tasks) > 1)]]
    for label in labels:
        line = [entry(rows.get((label, task)), result["score"]["column"]) for task in tasks]
        total = entry(overall.get(label), "normalised_iqm") or "cannot be normalised"
        lines.append([escaped(_cell(label)), *line, *[total] * (len(tasks) > 1)])
    return lines


def _markdown(result: Row) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|~$&!@#:])", r"\\\1", text)

    header, *rows = _by_label(result, escaped, _cell)
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    caption = escaped(_cell(_caption(result)))
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", caption])


def _latex(result: Row) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    def shown(value: float) -> str:
        digits = re.sub(r"e\+?(-?)0*(\d+)", r" \\cdot 10^{\1\2}", _cell(value))
        return f"${digits.replace(',', '{,}')}$"

    header, *rows = (" & ".join(line) + r" \\" for line in _by_label(result, escaped, shown))
    columns = "l" + "r" * header.count(" & ")
    return "\n".join([
        f"% {_cell(_caption(result))} It needs the booktabs package.",
        rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows,
        r"\bottomrule", r"\end{tabular}",
    ])  # fmt: skip


_WRITERS: dict[str, Callable[[Row], str]] = {
    "text": _text,
    "json": lambda result: json.dumps(result, indent=2),
    "csv": _csv,
    "markdown": _markdown,
    "latex": _latex,
}

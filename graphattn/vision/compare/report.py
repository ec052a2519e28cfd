"""The results of a comparison as a table, Markdown, CSV and a plot."""

import csv
import io
import re

from graphattn.support.files import write_atomically
from graphattn.vision.compare.summary import Row, Summary

FILES = ("results.md", "results.csv", "results.png")


def table(summary: Summary) -> tuple[list[str], list[list[str]], str]:
    """The header, the rows, and a `<` or `>` for each column. Empty columns are left out."""
    rows = summary.rows
    one_baseline = len({row.against for row in rows[1:]}) == 1 and not rows[0].against
    columns = [
        ("Variant", "<", [row.name for row in rows]),
        ("Top-1 %", ">", [_accuracy(row) for row in rows]),
        ("Difference", ">", [_number(row.difference, "+.2f") for row in rows]),
        ("Interval", ">", [_interval(row) for row in rows]),
        ("Against", "<", ["" if one_baseline else row.against or "" for row in rows]),
        ("Verdict", "<", [row.verdict for row in rows]),
        ("Parameters", ">", [f"{row.parameters:,}" for row in rows]),
        ("MMAC", ">", [_number(row.macs and row.macs / 1e6, ",.1f") for row in rows]),
        ("Train img/s", ">", [_number(_cost(row, "training"), ",.0f") for row in rows]),
        ("Infer img/s", ">", [_number(_cost(row, "inference"), ",.0f") for row in rows]),
        ("Peak MB", ">", [_number(_cost(row, "memory", 1e6), ",.1f") for row in rows]),
    ]
    header, align, cells = zip(*(column for column in columns if any(column[2])), strict=True)
    return list(header), [list(line) for line in zip(*cells, strict=True)], "".join(align)


def as_markdown(summary: Summary) -> str:
    header, rows, align = table(summary)
    rule = ["---" if side == "<" else "---:" for side in align]
    lines = [header, rule, *([_markdown_text(cell) for cell in row] for row in rows)]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{_markdown_text(summary.title)}\n\n{body}\n\n{' '.join(summary.notes)}\n"


def as_csv(summary: Summary) -> str:
    lines = [
        {
            "variant": _spreadsheet_text(row.name),
            "top1_mean": _number(row.mean, ".4f"),
            "top1_std": _number(row.spread, ".4f"),
            "against": _spreadsheet_text(row.against or ""),
            "difference": _number(row.difference, ".4f"),
            "verdict": row.verdict,
            "parameters": row.parameters,
            "multiply_adds": row.macs,
            "train_images_per_second": _number(_cost(row, "training"), ".1f"),
            "inference_images_per_second": _number(_cost(row, "inference"), ".1f"),
            "peak_memory_bytes": row.cost and row.cost.memory,
        }
        | {
            f"top1_seed_{seed}": _number(top1, ".4f")
            for seed, top1 in zip(summary.seeds, row.top1, strict=True)
        }
        | {"margin": _number(row.margin, ".4f")}
        for row in summary.rows
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(lines[0]))
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def write_reports(summary: Summary) -> None:
    from graphattn.vision.compare.plot import draw_comparison

    markdown, spreadsheet, picture = (summary.folder / name for name in FILES)
    write_atomically(markdown, as_markdown(summary).encode(errors="backslashreplace"))
    text = as_csv(summary)
    encoding = "utf-8" if text.isascii() else "utf-8-sig"  # Excel needs the mark to see UTF-8
    write_atomically(spreadsheet, text.encode(encoding, "backslashreplace"))
    draw_comparison(summary.rows, summary.title, picture)


def _accuracy(row: Row) -> str:
    return _number(row.mean, ".2f") + ("" if row.spread is None else f" ± {row.spread:.2f}")


def _interval(row: Row) -> str:
    if row.difference is None or row.margin is None:
        return ""
    return f"{row.difference - row.margin:+.2f} to {row.difference + row.margin:+.2f}"


def _cost(row: Row, figure: str, unit: float = 1) -> float | None:
    return None if row.cost is None else float(getattr(row.cost, figure)) / unit


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _markdown_text(text: str) -> str:
    """Character references read the same in every dialect, in a table cell too."""
    marks = r"[\\`*\[\]<>&|~$#{}:@\x00-\x1f\x7f-\x9f]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(f"(?!: )(?:{marks})", lambda match: f"&#{ord(match[0])};", text)


def _spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from reading a formula, a number or a date."""
    formula = re.match(r"""\s*[=+\-@＝＋－＠']|[\t\r\n]""", text)
    value = re.fullmatch(r"(?i)[\d\s.,:/%$()+-]*\d(e[+-]?\d+)?[\s.%)]*|true|false", text)
    return f"'{text}" if formula or value else text

import csv
import html
import re
import warnings

import markdown
import pytest

from graphattn.compare import Row, Summary
from graphattn.compare.report import write_reports
from graphattn.compare.summary import judge


def row(*top1, name="variant"):
    return Row(name, top1, 1000, None, None, "first")


@pytest.mark.parametrize(
    ("top1", "verdict"),
    [
        ((70.0, 72.0, 74.0), "within spread"),
        ((71.0, 73.0, 75.0), "within spread"),  # 3 points ahead, with deviations of 1 and 2
        ((71.1, 73.1, 75.1), "better"),
        ((68.9, 68.9, 68.9), "worse"),
        ((99.0,), "spread unknown"),
        ((99.0, None, 99.0), "diverged with 1 of 3 seeds"),
    ],
)
def test_verdicts(top1, verdict):
    assert judge(row(*top1), row(69.0, 70.0, 71.0)).verdict == verdict


def test_names_stay_text(tmp_path):
    risky = ["=1+1", "@SUM(A1)", "+x", "-x", " =x", "3/4", "1e5", "007"]
    plain = ['a, "b"', "a|b\nc", "<b>*x*</b> [y](z) &amp;", "$x^{", "猫 café", "_a_ b_c", "3×3"]
    rows = tuple(judge(row(50.0, 52.0, name=name), row(60.0, 61.0)) for name in risky + plain)
    with warnings.catch_warnings(action="error"):  # such as a glyph that no font has
        write_reports(Summary(tmp_path, "$猫^{", (0, 1), rows, ()))

    with (tmp_path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["variant"] for line in lines] == [f"'{name}" for name in risky] + plain
    assert {float(line["difference"]) for line in lines} == {-9.5}
    page = markdown.markdown((tmp_path / "results.md").read_text("utf-8"), extensions=["tables"])
    cells = re.findall(r"<tr>\n<td>(.*?)</td>", page)
    assert not any("<" in cell for cell in cells)
    assert [html.unescape(cell) for cell in cells] == [name.strip() for name in risky + plain]

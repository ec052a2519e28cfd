import csv
import html
import re
import warnings

import markdown
import numpy as np
import pytest
from scipy import stats

from graphattn.vision.compare import Row, Summary
from graphattn.vision.compare.report import write_reports
from graphattn.vision.compare.summary import judge


def judged(*table, names=None):
    """The first is the baseline of the others."""
    names = names or [str(number) for number in range(len(table))]
    against = [None] + names[:1] * (len(names) - 1)
    rows = zip(names, table, against, strict=True)
    return judge([Row(name, tuple(top1), 1000, None, None, base) for name, top1, base in rows])


@pytest.mark.parametrize(
    ("top1", "verdict"),
    [
        ((72.0, 71.0, 73.0), "undecided"),
        ((70.1, 70.9, 72.0), "better"),  # ahead by a point with every seed
        ((63.0, 65.0, 65.5), "worse"),
        ((99.0, None, 99.0), "diverged with 1 of 3 seeds"),
    ],
)
def test_verdicts(top1, verdict):
    assert judged((69.0, 70.0, 71.0), top1)[1].verdict == verdict


def test_what_gives_no_interval():
    assert judged([70.0], [99.0])[1].verdict == "spread unknown"
    assert judged([70.0, None], [80.0, 81.0])[1].verdict == "baseline diverged"
    pair = [70.0, 72.0, 71.0], [80.0, 81.0, 83.0]
    assert judged(*pair, [1.0, None, 9.0])[1].margin == judged(*pair)[1].margin


def test_two_variants_get_the_paired_t_interval():
    first, second = [69.0, 70.5, 71.0, 68.2], [70.4, 70.9, 73.0, 69.1]
    row = judged(first, second)[1]
    low, high = stats.ttest_rel(second, first).confidence_interval()
    assert (row.difference - row.margin, row.difference + row.margin) == pytest.approx((low, high))


def simulate(variants, seeds, gain, count=1000):
    """Verdicts where noise deviates by 1 and seeds by 2, and the last variant gains."""
    random = np.random.default_rng([variants, seeds])
    top1 = random.normal(70, 2, (count, 1, seeds)) + random.normal(size=(count, variants, seeds))
    top1[:, -1] += gain
    return np.array([[row.verdict for row in judged(*table)[1:]] for table in top1.tolist()])


@pytest.mark.parametrize(("variants", "seeds"), [(2, 2), (2, 10), (5, 3), (14, 3)])
def test_equal_variants_are_told_apart_in_one_comparison_of_twenty(variants, seeds):
    assert 0.02 < (simulate(variants, seeds, 0) != "undecided").any(1).mean() < 0.065


def test_more_seeds_find_a_real_gain_more_often():
    found = [(simulate(2, seeds, 1)[:, 0] == "better").mean() for seeds in (2, 5, 10, 30)]
    assert found == pytest.approx([0.06, 0.23, 0.51, 0.96], abs=0.04)


def test_names_stay_text(tmp_path):
    risky = ["=1+1", "@SUM(A1)", "+x", "-x", " =x", "3/4", "1e5", "007"]
    plain = ['a, "b"', "a|b\nc", "<b>*x*</b> [y](z) &amp;", "$x^{", "猫 café", "_a_ b_c", "3×3"]
    rows = judged([60.0, 61.0], *[[50.0, 52.0]] * len(risky + plain), names=["a", *risky, *plain])
    with warnings.catch_warnings(action="error"):  # such as a glyph that no font has
        write_reports(Summary(tmp_path, "$猫^{", (0, 1), rows[1:], ()))

    with (tmp_path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["variant"] for line in lines] == [f"'{name}" for name in risky] + plain
    assert {float(line["difference"]) for line in lines} == {-9.5}
    page = markdown.markdown((tmp_path / "results.md").read_text("utf-8"), extensions=["tables"])
    cells = re.findall(r"<tr>\n<td>(.*?)</td>", page)
    assert not any("<" in cell for cell in cells)
    assert [html.unescape(cell) for cell in cells] == [name.strip() for name in risky + plain]

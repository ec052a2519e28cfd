"""Labels as tables and arrays give them: in several spellings, or missing."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from graphattn.vision.data.dataset import listed, plain_number

_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "<NA>"}
_MISSING |= {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}  # a formula that failed
_MISSING_NUMBER = {"None", "none", "null", "na", "?", "-"}  # among names, these may be classes


def tidy_labels(given: Mapping[str, Sequence[str]]) -> tuple[dict[str, list[str]], list[str]]:
    """Each split's labels with one spelling for a number and "" for none, and notes."""
    found = {label for labels in given.values() for label in labels}
    missing, names = set(_MISSING), found - _MISSING - _MISSING_NUMBER
    if names and all(_is_number(name) for name in names):
        missing |= _MISSING_NUMBER
    elif names and all(re.fullmatch("[A-Z]{2}", name) for name in names):
        missing.remove("NA")  # North America, or Namibia

    # A gap makes pandas write a column of whole numbers as 1.0.
    plain = {label: plain_number(label) for label in found}
    mixed = len(set(plain.values())) < len(found) or found & missing
    spelling = {k: "" if k in missing else plain[k] if mixed else k for k in found}
    tidy = {split: [spelling[label] for label in labels] for split, labels in given.items()}
    for split, labels in tidy.items():
        if split != "train" and set(labels) == {"-1"} and "-1" not in tidy.get("train", ["-1"]):
            tidy[split] = [""] * len(labels)  # how benchmarks withhold their test labels

    notes = []
    if merged := sorted(k for k in found if spelling[k] != k and spelling[k] in found - {""}):
        notes.append(f"Reading {listed(merged)} as {listed([spelling[k] for k in merged])}.")
    classes = sorted(set(spelling.values()) - {""})
    if 0 < len(odd := [name for name in classes if not _is_number(name)]) < len(classes) / 2:
        notes.append(f"Most classes are numbers, but there is also {listed(odd)}.")
    for how, fold in (("case", str.casefold), ("leading zeros", lambda name: name.lstrip("0"))):
        counts = Counter(map(fold, classes))
        if alike := [name for name in classes if counts[fold(name)] > 1]:
            notes.append(f"{listed(alike)} differ only in {how} but are separate classes.")
    return tidy, notes


def _is_number(label: str) -> bool:
    return re.fullmatch(r"-?[0-9]+", plain_number(label)) is not None

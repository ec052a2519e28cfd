"""What a user asks to compare: shared settings, variants and seeds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphattn.errors import InputError, check_choice, check_count
from graphattn.vision.training.preparation.resolve import inherit
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.config import Config
from graphattn.vision.training.settings.files import (
    flatten,
    load_config,
    parse_assignment,
    read_settings,
)

ATTENTION_OPTIONS = (
    *("pattern", "graph", "op", "bias", "symmetrize", "weights", "calibrate", "readout"),
    *("attention_dropout", "pattern_stages", "full_bias"),
)
MOST_VARIANTS = MOST_SEEDS = 100

_WORDS: dict[str, dict[str, Any]] = {
    "default": {},
    "full": {"graph": "full", "op": "dot"},
    "routed": {"graph": "routed", "op": "dot"},
}
# A comma or a space before KEY=, but not among the arguments of halo(8, reach=2) or in a table.
_BETWEEN_OPTIONS = re.compile(r"[\s,]+(?=[\w.]+=)(?![^({]*[)}])")


@dataclass(frozen=True)
class Variant:
    """One kind of attention. `against` names the variant that its accuracy is judged against."""

    name: str
    options: dict[str, Any]
    against: str | None = None


@dataclass(frozen=True)
class Comparison:
    """Each of `variants` is trained with the `shared` settings, once for each of `seeds`."""

    shared: Config
    variants: tuple[Variant, ...]
    seeds: tuple[int, ...]

    def config(self, variant: Variant) -> Config:
        """The settings of one variant's trainings, but for the seed."""
        patterned = any("pattern" in each.options for each in self.variants)
        model = dict(self.shared.model)
        if not self.shared.finetune:  # or each variant would get the default that suits it
            model.setdefault("name", "pat_nano" if patterned or "pattern" in model else "gha_nano")
        if variant.options.keys() & {"pattern", "graph"}:
            model = {key: model[key] for key in model if key not in ("pattern", "graph")}
        return self.shared.model_copy(update={"model": model | variant.options})


def load_comparison(
    file: str | Path | None = None,
    variants: Sequence[str] = (),
    changes: Mapping[str, Any] | None = None,
    *,
    reporter: Reporter | None = None,
) -> Comparison:
    """A comparison from a TOML file, further variants, and changes to the shared settings.

    Examples:
        >>> comparison = load_comparison(variants=["default", "op=gcn"], changes={"seeds": 2})
        >>> comparison.variants[1].options, comparison.seeds
        ({'op': 'gcn'}, (0, 1))
    """
    settings = (read_settings(Path(file), reporter) if file else {}) | flatten(changes or {})
    tables = settings.pop("variant", None) or settings.pop("variants", [])
    if not isinstance(tables, list) or any(key.startswith("variant") for key in settings):
        raise InputError("each variant begins with a line [[variant]], in double brackets")
    if "seed" in settings:
        raise InputError("a comparison takes seeds, a count or a list, in place of seed")
    seeds = check_seeds(settings.pop("seeds", 3))
    chosen = [_from_table(table) for table in tables] + [_from_text(text) for text in variants]
    _check_variants(chosen)
    shared = inherit(load_config(None, settings), reporter or Reporter())
    return Comparison(shared, tuple(chosen), seeds)


def check_seeds(seeds: object) -> tuple[int, ...]:
    """The seeds that a count or a list stands for."""
    given = seeds if isinstance(seeds, list | tuple) else range(check_count("seeds", seeds))
    if not given or given[MOST_SEEDS:]:
        raise InputError(f"a comparison takes 1 to {MOST_SEEDS} seeds, got {seeds!r}")
    chosen = tuple(check_count("a seed", seed, 0) for seed in given)
    if len(set(chosen)) < len(chosen):
        raise InputError(f"a repeated seed would understate the spread, got {list(chosen)}")
    return chosen


def _from_text(text: str) -> Variant:
    if text in _WORDS:
        return Variant(text, dict(_WORDS[text]))
    if not re.match(r"[\w.]+=", text):
        return Variant(text, {"pattern": text})
    return _from_table({"name": text, **dict(map(parse_assignment, _BETWEEN_OPTIONS.split(text)))})


def _from_table(table: object) -> Variant:
    if isinstance(table, str):
        return _from_text(table)
    if not isinstance(table, Mapping):
        raise InputError(f"a variant is a [[variant]] table, got {table!r}")
    options = {key.lower().replace("-", "_").removeprefix("model."): table[key] for key in table}
    name, against = options.pop("name", None), options.pop("against", None)
    if name is None:
        name = " ".join(f"{key}={value}" for key, value in options.items()) or "default"
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"a variant's name must be text, got {name!r}")
    for option in options:
        try:
            check_choice("option", option, ATTENTION_OPTIONS)
        except InputError as error:
            raise InputError(f"variant {name!r} may change only the attention: {error}") from None
    return Variant(name, options, against)


def _check_variants(variants: Sequence[Variant]) -> None:
    if not 2 <= len(variants) <= MOST_VARIANTS:
        raise InputError(
            f"a comparison takes 2 to {MOST_VARIANTS} variants, got {len(variants)}; "
            "try: graphattn compare default full"
        )
    names = [variant.name for variant in variants]
    for variant in variants:
        if names.count(variant.name) > 1:
            raise InputError(f"two variants are named {variant.name!r}; rename one")
        if variant.against is not None:
            others = [name for name in names if name != variant.name]
            check_choice(f"variant to judge {variant.name!r} against", variant.against, others)

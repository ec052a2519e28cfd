"""Settings as TOML: reading what people write, and layering recipe, file and flags."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphattn.errors import InputError, check_choice
from graphattn.support.text import read_text
from graphattn.training.config import Config

RECIPES = Path(__file__).parent / "recipes"

_PATH_SETTING = re.compile(
    r"""^([ \t]*[\w.]*(?:data|finetune|teacher|pattern)[ \t]*=[ \t]*)("[^"\n]+"|'[^'\n]+')""",
    re.IGNORECASE | re.MULTILINE,
)


def load_config(file: str | Path | None = None, changes: Mapping[str, Any] | None = None) -> Config:
    """Settings from the defaults, then a recipe, then a TOML file, then `changes`.

    Args:
        file: A TOML file, such as a run's `config.toml`.
        changes: Settings by name, nested or dotted: `{"epochs": 3, "model.op": "gcn"}`.
            Here or in the file, `recipe` names a shipped recipe to start from.
    """
    settings = (read_settings(Path(file)) if file else {}) | flatten(changes or {})
    while "recipe" in settings:  # one recipe may build on another
        recipe = settings.pop("recipe")
        check_choice("recipe", recipe, sorted(path.stem for path in RECIPES.glob("*.toml")))
        settings = read_settings(RECIPES / f"{recipe}.toml") | settings
    return Config.from_dict(_nest(settings))


def parse_assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"a setting is written KEY=VALUE, such as model.op=gcn, got {text!r}")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def read_settings(path: Path) -> dict[str, Any]:
    """A TOML file's settings, by dotted name."""
    if not path.is_file():
        raise InputError(f"there is no settings file {path}")
    lines = _as_meant(read_text(path))
    if not any(map(str.strip, lines)):
        raise InputError(f"the settings file {path} is empty")
    try:
        return flatten(tomllib.loads("\n".join(lines)))
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = lines[int(place[1]) - 1 if place else -1].strip()[:100]
        raise InputError(
            f"{path} is not TOML: {error}: {line!r}. "
            'Settings look like lr = 0.001 or data = "photos", and comments start with #'
        ) from None


def _as_meant(text: str) -> list[str]:
    """The lines without a title or closing semicolons, and with Windows paths made portable."""
    separators = re.compile(r"\\\\|\\(?!u[0-9a-fA-F]{4})")
    text = _PATH_SETTING.sub(lambda match: match[1] + separators.sub("/", match[2]), text)
    lines = [
        line.rstrip("; \t") if line.rstrip().endswith(";") else line for line in text.split("\n")
    ]
    for number, line in enumerate(lines):
        words = re.findall(r"\w+", line.lower())
        if words and not line.lstrip().startswith("#"):
            setting = difflib.get_close_matches(words[0], [*Config.model_fields, "recipe"], 1, 0.8)
            if setting or "=" in line or line.lstrip().startswith("["):
                return [""] * number + lines[number:]
    return lines


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted lower-case name. A model option that is itself a table stays whole."""
    flat: dict[str, Any] = {}
    for key, value in _entries(settings):
        name = key.lower().replace("-", "_")
        name = "model.name" if name == "model" else name
        if name in flat:
            raise InputError(f"{name} is set twice, to {flat[name]!r} and to {value!r}")
        flat[name] = str(value) if isinstance(value, Path) else value
    return flat


def _entries(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and "." not in key:
            yield from ((f"{key}.{inner}", entry) for inner, entry in value.items())
        else:
            yield key, value


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: value for key, value in flat.items() if "." not in key}
    for key, value in flat.items():
        table, dot, name = key.partition(".")
        if dot:
            if not isinstance(nested.setdefault(table, {}), dict):
                raise InputError(f"{key} cannot be set: {table} is already {nested[table]!r}")
            nested[table][name] = value
    return nested

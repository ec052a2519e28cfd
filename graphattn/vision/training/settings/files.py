"""Settings as TOML: reading what people write, and layering recipe, file and flags."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphattn.errors import InputError, check_choice
from graphattn.support.text import read_text
from graphattn.vision.training.reporter import Reporter
from graphattn.vision.training.settings.config import Config

RECIPES = Path(__file__).parent / "recipes"

_PATH_SETTING = re.compile(
    r"""(\b(?:data|finetune|teacher|pattern)["']?[ \t]*=[ \t]*)"""
    r"""("(?:[^"\\\n]|\\.)+"(?=[ \t]*(?:[#;,}]|$))|"[^"\n]+"|'[^'\n]+')""",
    re.IGNORECASE | re.MULTILINE,
)
_ESCAPE = re.compile(r"""\\(?:[\\"](?!$)|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
# A line that means to set something, in a syntax that is not TOML's. Any other is a title.
_MEANT_AS_SETTING = re.compile(
    r"""
      .*= | \[ | \{ | --?\w
    | \w+[_.][\w.]+ [:\s]+ \S+$                          # num_epochs 3
    | [a-z][\w -]* : \s*\S*$                             # optimiser: adam
    | .*: \s* (?:[-+]?[\d.]+|(?i:true|false)|["'[].*)$   # Batch size: 32
    | .*[:\s] (?:0?\.\d+|[\d.]+[eE]-\d+)$                # Learning rate 0.01
    | [a-z][a-z -]* \s (?:[\d.]+|true|false)$            # batch size 32
    """,
    re.VERBOSE,
)


def load_config(
    file: str | Path | None = None,
    changes: Mapping[str, Any] | None = None,
    *,
    reporter: Reporter | None = None,
) -> Config:
    """Settings from the defaults, then a recipe, then a TOML file, then `changes`.

    Those are nested or dotted: `{"epochs": 3, "model.op": "gcn"}`.
    """
    settings = (read_settings(Path(file), reporter) if file else {}) | flatten(changes or {})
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
        assignment = _PATH_SETTING.sub(_portable, f"{key} = {value}")
        return key, tomllib.loads(f"value ={assignment.partition('=')[2]}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def read_settings(path: Path, reporter: Reporter | None = None) -> dict[str, Any]:
    """A TOML file's settings, by dotted name."""
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f"there is no settings file {path}")
    text = _PATH_SETTING.sub(_portable, read_text(path))
    lines = [re.sub(r";[; \t]*$", "", line) for line in text.split("\n")]
    for number in _title(lines):
        title, lines[number] = lines[number].strip()[:100], ""
        if reporter:
            reporter.note(f"Skipping line {number + 1} of {path} as a title: {title!r}.")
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


def _portable(setting: re.Match[str]) -> str:
    """A path with `/` for Windows' separators, whether or not they were escaped."""
    name, path = setting.groups()
    typed_raw = "\\" in _ESCAPE.sub("", path) or re.match(r'"(?:[A-Za-z]:|\.+)\\[uU]', path)
    plain = path.replace("\\", "/")
    if path[0] == "'" or typed_raw or os.path.exists(plain[1:-1]):  # noqa: PTH110 (never raises)
        return name + re.sub(r"(?<=..)//", "/", plain)
    return name + path.replace("\\\\", "/")


def _title(lines: list[str]) -> list[int]:
    """The lines of text above the first that is meant as a setting."""
    title: list[int] = []
    for number, line in enumerate(map(str.strip, lines)):
        if line and not line.startswith("#"):
            words = re.findall(r"\w+", line.lower())[:1]
            names = [*Config.model_fields, "recipe"]
            known = words and difflib.get_close_matches(words[0], names, 1, 0.8)
            if known or (words and _MEANT_AS_SETTING.match(line.partition(" #")[0].rstrip())):
                return title
            title.append(number)
    return []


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

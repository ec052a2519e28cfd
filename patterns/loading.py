"""Finding the pattern that a user names: in the gallery, in a Python file or in a text file."""

import ast
import itertools
import re
import sys
import traceback
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphattn.errors import InputError, check_choice
from graphattn.patterns.gallery import GALLERY
from graphattn.patterns.limits import check_limit
from graphattn.patterns.pattern import Pattern
from graphattn.support.text import read_text

MAX_FILE_BYTES = 2**20

_OPTIONS = ("ndim", "border", "lattice", "offset")
_CALL = re.compile(r"([\w-]+)\s*(\(.*\))?", re.DOTALL)
_SETTING = re.compile(r"\s*(\w+)\s*[=:](.*)")
_OBJECT = re.compile(r"(.*\.py)(?::(.*))?", re.IGNORECASE)


def as_pattern(value: object) -> Pattern:
    """A pattern, a gallery name or stored data as a pattern. Reads no file and runs no code."""
    if isinstance(value, Pattern):
        return value
    if isinstance(value, str):
        return from_gallery(value)
    if isinstance(value, Mapping):
        return Pattern.from_dict(value)
    raise InputError(f"a pattern is a Pattern, a gallery name or a stored dict, got {value!r}")


def load_pattern(text: str) -> Pattern:
    """The pattern for `octagon`, `square(2, 4)`, `file.py:object` or the path of a text file."""
    if in_python := _OBJECT.fullmatch(text):
        return _from_python(Path(in_python[1]).expanduser(), in_python[2])
    if in_gallery(text) or (_CALL.fullmatch(text.strip()) and not Path(text).is_file()):
        return from_gallery(text)
    path = Path(text).expanduser()
    art = _read(path)
    try:
        return _from_art(art)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def in_gallery(text: str) -> bool:
    call = _CALL.fullmatch(text.strip())
    return call is not None and _spelling(call[1]) in GALLERY


def from_gallery(text: str) -> Pattern:
    """A gallery pattern by name, with any literal arguments: `halo(8, reach=2)`."""
    call = _CALL.fullmatch(text.strip())
    name = _spelling(call[1]) if call else text
    check_choice("pattern", name, GALLERY)
    assert call is not None
    try:
        node = ast.parse(f"f{call[2] or '()'}", mode="eval").body
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            raise ValueError
        args = [ast.literal_eval(arg) for arg in node.args]
        keywords = {str(word.arg): ast.literal_eval(word.value) for word in node.keywords}
    except (SyntaxError, ValueError):
        raise InputError(
            f"cannot read the arguments of {text!r}; write numbers and quoted strings, "
            "as in \"halo(8, border='wrap')\""
        ) from None
    try:
        return GALLERY[name](*args, **keywords)
    except TypeError as error:
        raise InputError(f"wrong arguments in {text!r}: {error}") from None


def _spelling(name: str) -> str:
    return name.lower().replace("-", "_").replace("neighborhood", "neighbourhood")


def _read(path: Path) -> str:
    if not path.is_file():
        raise InputError(
            f"there is no pattern file {path}; give a text file, file.py:object, "
            f"or one of {', '.join(GALLERY)}"
        )
    check_limit(f"the size in bytes of {path}", path.stat().st_size, MAX_FILE_BYTES)
    return read_text(path)


def _from_art(text: str) -> Pattern:
    """Art, after any lines such as `ndim = 3` that give the options of `Pattern.from_ascii`."""
    lines = text.splitlines()
    options: dict[str, Any] = {}
    for index, line in enumerate(lines):
        if setting := _SETTING.fullmatch(line):
            key = setting[1].lower()
            check_choice(f"setting at line {index + 1}:", key, _OPTIONS)
            if key in options:
                raise InputError(f"line {index + 1} sets {key} a second time; keep one")
            options[key] = _value(setting[2].strip())
            lines[index] = ""  # so that messages count lines as the file does
        elif line.strip():
            break
    if "ndim" not in options and _has_slices(lines):
        raise InputError(
            "blank lines divide the art as if into slices; start the file with the line "
            "'ndim = 3' if it is 3-D, or else with 'ndim = 2'"
        )
    return Pattern.from_ascii("\n".join(lines), **options)


def _value(text: str) -> object:
    """A Python literal, or bare words such as `clip, wrap`."""
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError):
        words = re.findall(r"[^\s,]+", text)
        return words if len(words) > 1 else text


def _has_slices(lines: list[str]) -> bool:
    """Whether blank lines cut the first kernel into blocks of one height, as in 3-D art."""
    first = itertools.takewhile(lambda line: "---" not in line, lines)
    runs = itertools.groupby(first, key=lambda line: bool(line.strip()))
    heights = [len(list(run)) for filled, run in runs if filled]
    return len(heights) > 1 and min(heights) == max(heights) > 1


def _from_python(path: Path, name: str | None) -> Pattern:
    source = _read(path)
    module = types.ModuleType("graphattn_user_pattern")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    sys.path.insert(0, folder := str(path.resolve().parent))  # the file may import its neighbours
    try:
        exec(compile(source, str(path), "exec"), vars(module))
        value = vars(module).get(name or "")
        value = value() if callable(value) else value
    except (Exception, SystemExit) as error:
        raise InputError(_where_it_failed(path, error)) from None
    finally:
        sys.path.remove(folder)
    patterns = {key: item for key, item in vars(module).items() if isinstance(item, Pattern)}
    if isinstance(value, Pattern):
        return value
    if name in vars(module):
        raise InputError(f"{name} in {path} must be a Pattern, got {type(value).__name__}")
    if not name and len(patterns) == 1:
        return next(iter(patterns.values()))
    problem = f"defines no {name!r}" if name else f"needs a name, as in {path}:NAME"
    raise InputError(f"{path} {problem}; its patterns: {', '.join(patterns) or 'none'}")


def _where_it_failed(path: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return f"{path}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    where = f"{path}, line {lines[-1]}" if lines else str(path)
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return f"{where}: {kind}{error}"

"""Finding the pattern that a user names: in the gallery, in a Python file or in a text file."""

import ast
import contextlib
import inspect
import itertools
import re
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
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
    """The pattern for `octagon`, `square(2, 4)`, `file.py`, `file.py:disc(2)` or a text file."""
    if in_python := _OBJECT.fullmatch(text):
        return _from_python(Path(in_python[1]).expanduser(), in_python[2] or "")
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
    args, keywords = _arguments(call[2], text)
    try:
        return GALLERY[name](*args, **keywords)
    except TypeError as error:
        raise InputError(f"wrong arguments in {text!r}: {error}") from None


def _arguments(brackets: str | None, text: str) -> tuple[list[Any], dict[str, Any]]:
    """The literals in the `brackets` of the call `text`."""
    try:
        node = ast.parse(f"f{brackets or '()'}", mode="eval").body
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            raise ValueError
        args = [ast.literal_eval(arg) for arg in node.args]
        keywords = {str(word.arg): ast.literal_eval(word.value) for word in node.keywords}
    except (SyntaxError, ValueError, TypeError):
        raise InputError(
            f"cannot read the arguments of {text!r}; write numbers and quoted strings, "
            "as in \"halo(8, border='wrap')\""
        ) from None
    return args, keywords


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


def _from_python(path: Path, wanted: str) -> Pattern:
    """What `wanted` names or calls in a file. If it is empty, the file's only pattern."""
    call = _CALL.fullmatch(wanted.strip())
    name, brackets = call.groups() if call else (wanted, None)
    args, keywords = _arguments(brackets, wanted)
    source = _read(path)
    module = types.ModuleType("graphattn_user_pattern")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    with _running(path):
        exec(compile(source, str(path), "exec"), vars(module))

    patterns = [key for key, item in vars(module).items() if isinstance(item, Pattern)]
    makers = [key for key, item in vars(module).items() if _may_make_a_pattern(item, module)]
    if not name and len(patterns or makers) == 1:
        (name,) = patterns or makers
    if name not in vars(module):
        problem = f"defines no {name!r}" if name else f"needs a name, as in {path}:NAME"
        raise InputError(
            f"{path} {problem}; its patterns: {', '.join(patterns + makers) or 'none'}"
        )

    value = vars(module)[name]
    if callable(value):
        with _running(path):
            value = value(*args, **keywords)
    elif brackets:
        raise InputError(f"{name} in {path} is no function, so it takes no arguments")
    if not isinstance(value, Pattern):
        raise InputError(f"{name} in {path} must be a Pattern, got {type(value).__name__}")
    return value


def _may_make_a_pattern(value: object, module: types.ModuleType) -> bool:
    """Whether it is a public function of the file, other than `main`, that needs no argument."""
    if not (inspect.isfunction(value) and value.__module__ == module.__name__):
        return False
    try:
        inspect.signature(value).bind()
    except TypeError:
        return False
    return value.__name__ != "main" and not value.__name__.startswith("_")


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    """Around a file's code: it may import its neighbours, and its errors give the line."""
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(_where_it_failed(path, error)) from None
    finally:
        sys.path.remove(folder)


def _where_it_failed(path: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return f"{path}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    where = f"{path}, line {lines[-1]}" if lines else str(path)
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return f"{where}: {kind}{error}"

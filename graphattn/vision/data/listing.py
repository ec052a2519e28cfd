"""Finding the image files below a folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphattn.errors import InputError
from graphattn.vision.images.reading import suffixes

# Left by archivers, NAS indexers and Windows. Names that start with a dot are ignored as well.
_CLUTTER = {
    *("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"),
    *("Thumbs.db", "desktop.ini"),
}
_BESIDE_A_RUNS_CONFIG = ("model.safetensors", "checkpoint.safetensors", "metrics.jsonl", ".lock")


def wanted(name: str) -> bool:
    """Whether a file or folder is the user's own."""
    return not name.startswith(".") and name not in _CLUTTER


def is_image_name(name: str) -> bool:
    """Whether a file name ends as an image's does."""
    return name[name.rfind(".") :].lower() in suffixes()


def is_run(folder: Path) -> bool:
    """Whether it is a run or a comparison, whose pictures are not data."""
    has = os.path.exists  # unlike Path's, it passes over a folder that may not be entered
    if has(folder / "config.toml"):
        return any(has(folder / name) for name in _BESIDE_A_RUNS_CONFIG)
    return has(folder / "comparison.json")


class Walker:
    """Lists `roots`, following links, but entering no folder twice nor one root from another.

    Attributes:
        files: Those passed over because they are not named like images.
        folders: Those passed over as runs or repeats.
    """

    def __init__(self, roots: Iterable[Path]) -> None:
        self.roots = {root.resolve() for root in roots}
        self.above = {parent for root in self.roots for parent in root.parents}
        self.entered = set(self.roots)
        self.files: list[str] = []
        self.folders: list[str] = []

    def images(self, root: str | Path) -> Iterator[str]:
        """The image files at any depth, in the same order on every machine."""

        def fail(error: OSError) -> None:
            raise InputError(f"cannot list {error.filename}: {error.strerror}")

        for parent, folders, files in os.walk(root, onerror=fail, followlinks=True):
            folders[:] = [n for n in sorted(folders) if wanted(n) and self._enter(Path(parent, n))]
            for name in filter(wanted, sorted(files)):
                file = os.path.join(parent, name)  # noqa: PTH118 (Path is slow for millions)
                if is_image_name(name):
                    yield file
                else:
                    self.files.append(file)

    def _enter(self, folder: Path) -> bool:
        real = folder.resolve()
        loops = folder.is_symlink() and (real in self.above or self.roots & {*real.parents})
        if loops or real in self.entered or is_run(folder):
            self.folders.append(str(folder))
            return False
        self.entered.add(real)
        return True


def images_under(folder: str | Path) -> Iterator[str]:
    """The image files at any depth below one folder."""
    return Walker([Path(folder)]).images(folder)

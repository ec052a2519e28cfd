"""Finds the packages; all other metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

# `graphattn/patterns` and `graphattn/cli` are links to top-level folders. Where git wrote them as
# plain files, as it does on Windows, the folders are named here instead.
unlinked = {
    f"graphattn.{name}": name
    for name in ("patterns", "cli")
    if not Path("graphattn", name).is_dir()
}
setup(packages=[*find_packages(include=["graphattn*"]), *unlinked], package_dir=unlinked)

"""The container for models and checkpoints: safetensors with a versioned, checksummed header."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from graphattn.errors import InputError
from graphattn.support.files import write_atomically

FORMAT = 1


def write_archive(
    path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Write atomically. Equal contents give equal bytes."""
    for name in (name for name in tensors if not isinstance(tensors[name], Tensor)):
        raise InputError(
            f"only tensors can be stored, and {name} is a {type(tensors[name]).__name__}"
        )
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    described = {"format": FORMAT, "kind": kind, **header}
    text = json.dumps({**described, "crc32": _checksum(described, copies)})
    # One key, because safetensors writes several in no fixed order.
    write_atomically(path, save(copies, {"graphattn": text}))


def is_archive(path: Path) -> bool:
    """Whether `path` claims to be a file of `write_archive`'s."""
    try:
        with safe_open(path, framework="pt") as file:
            return "graphattn" in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and tensors of a file that `write_archive` wrote with the same `kind`."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        with safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get("graphattn")
            if text is None:
                raise InputError(f"{path} was not written by graphattn: it has no model settings")
            header = json.loads(text)
            if header["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {header['format']}, and this version of graphattn reads "
                    f"up to {FORMAT}; upgrade graphattn"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header.pop("crc32") != _checksum(header, tensors):
            raise InputError(f"{path} is damaged: its checksum does not match; copy it again")
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or is not a safetensors file ({error})") from None
    if header["kind"] != kind:
        raise InputError(f"{path} holds a {header['kind']}, not a {kind}")
    return header, tensors


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum

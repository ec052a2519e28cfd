"""Keeping freed memory in the process, for commands that train."""

import ctypes
import os
import platform

# glibc's `mallopt` parameters, with the variables that set them in a new process.
_SETTINGS = ((-1, "MALLOC_TRIM_THRESHOLD_", 2**30), (-3, "MALLOC_MMAP_THRESHOLD_", 2**25))


def keep_freed_memory() -> None:
    """Stop glibc from returning a step's tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    for parameter, variable, value in _SETTINGS:
        if variable not in os.environ:
            os.environ[variable] = str(value)
            ctypes.CDLL(None).mallopt(parameter, value)

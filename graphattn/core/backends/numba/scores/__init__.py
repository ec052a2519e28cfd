"""Compiling a traced score, with its derivative, to small functions that a kernel calls."""

"""Timings and memory of attention and of whole models, against their peers."""

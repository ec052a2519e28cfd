"""Graphs of who hears whom, in three forms (tiles, per-sample, edges), and their builders."""

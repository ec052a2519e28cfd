"""Plumbing that every layer may use: files, locks, text and registries of names."""

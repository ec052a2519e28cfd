"""The epochs and their steps."""

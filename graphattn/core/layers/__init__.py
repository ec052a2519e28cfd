"""Layers that join a builder and an operator."""

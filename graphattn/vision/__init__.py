"""The two papers' image models, with their data, trainer and pictures."""

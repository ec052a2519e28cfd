"""Back ends: each runs the two primitives, and `reference` defines their result."""

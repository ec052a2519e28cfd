"""A user's `score_mod` or `mask_mod`, as steps that torch replays or a kernel compiles."""

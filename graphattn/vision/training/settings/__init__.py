"""What a training is asked to do: the settings, their files and the papers' recipes."""

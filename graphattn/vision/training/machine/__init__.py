"""Where a training runs: its device, its peers and the signals that stop it."""

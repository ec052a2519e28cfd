"""Pictures: of patterns, of learned graphs and of training runs."""

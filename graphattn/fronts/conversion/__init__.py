"""Converting pretrained models, so that their attention runs on graphs."""

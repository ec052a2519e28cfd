"""Importing this module lets transformers load any model with `attn_implementation="graphattn"`.

Windows, chunks, padding and packed sequences are then skipped and not masked, with the same
results. It also lets a ViT that was saved with a graph come back with it.

Examples:
    >>> import graphattn.transformers
    >>> from transformers import AutoModel, ModernBertConfig
    >>> config = ModernBertConfig(hidden_size=24, intermediate_size=24, num_hidden_layers=2)
    >>> model = AutoModel.from_config(config, attn_implementation="graphattn")
"""

from graphattn.fronts.conversion import transformers_models

transformers_models.check_version()

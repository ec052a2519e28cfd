"""Small tools on tensors and on the modes that torch runs in. They know nothing of graphs."""

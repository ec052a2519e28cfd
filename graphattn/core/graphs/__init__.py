"""The public `Graph`, the builders that make one, and the scope of a layer's operator."""

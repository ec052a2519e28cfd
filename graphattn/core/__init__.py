"""The attention core: graphs, the operators on them, and the back ends that run those."""

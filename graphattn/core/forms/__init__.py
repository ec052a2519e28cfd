"""How graphs are stored. Back ends see these forms; users see `Graph`, which wraps one."""

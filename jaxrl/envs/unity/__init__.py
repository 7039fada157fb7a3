"""Unity ML-Agents: the connection to a running game, its messages, and its `.demo` files."""

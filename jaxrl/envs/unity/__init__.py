"""Unity ML-Agents: its messages, what they say about an agent, and its `.demo` files."""

"""What the tests share: small envs and agents, comparisons, and ways to run the command and the originals."""

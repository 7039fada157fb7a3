"""What algorithms share: the agent, its builder, the optimiser, add-ons and the off-policy base."""

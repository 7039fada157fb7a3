"""What acts: one agent's policy, a team's, and a policy fitted to other spaces."""

"""Unity ML-Agents: release 1.1 ("current") and release 0.22 ("legacy")."""

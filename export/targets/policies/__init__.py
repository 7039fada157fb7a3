"""The continuous policies of Adversarial Soft Advantage Fitting (Barde et al. 2020, arXiv 2006.13258)."""

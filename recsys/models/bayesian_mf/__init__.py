"""Bayesian matrix factorization, the default model of ratings."""

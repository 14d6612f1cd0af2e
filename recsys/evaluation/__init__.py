"""Splits, metrics and paired comparisons of models."""

"""Sparse products, truncated SVD and top-N, on arrays alone."""

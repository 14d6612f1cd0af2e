"""Spectral clustering of points and graphs."""

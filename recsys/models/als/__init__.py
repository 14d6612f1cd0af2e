"""Alternating least squares, on implicit and on explicit feedback."""

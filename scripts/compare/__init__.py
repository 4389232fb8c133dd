"""Comparisons of results and speed with other programs."""

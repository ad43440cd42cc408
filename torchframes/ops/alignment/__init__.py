"""Finds the shifts that align frames."""

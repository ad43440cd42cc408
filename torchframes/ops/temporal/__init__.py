"""Sums, averages and statistics of each pixel over time."""

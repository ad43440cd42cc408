"""Medians and clipped means of stacks that do not fit in memory, one strip at a time."""

"""Writes results to files and plots."""

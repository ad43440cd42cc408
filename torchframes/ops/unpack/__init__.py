"""Unpacking rows of 10- and 12-bit pixels."""

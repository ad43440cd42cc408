"""Averages over time that outliers do not sway."""

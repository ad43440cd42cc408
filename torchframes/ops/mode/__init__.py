"""The mode filter."""

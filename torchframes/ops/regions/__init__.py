"""Statistics of labelled regions and of boxes."""

"""Statistics of the tiles of a frame."""

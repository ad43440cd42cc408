"""Pinned host memory, its limit, and the pool of staging buffers."""

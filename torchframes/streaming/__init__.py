"""Moves frames to a device and results back in bounded memory, overlapping copies and kernels."""

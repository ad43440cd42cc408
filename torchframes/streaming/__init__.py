"""Moves frames to a device and results back, overlapped and in bounded memory. Private."""

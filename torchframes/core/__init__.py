"""Tensor layouts, `as_frames`, host memory and torch compatibility. It imports no other layer."""

"""Private: use `torchframes.FrameAccumulator`."""

"""`FrameAccumulator`, its running sums and its stored form."""

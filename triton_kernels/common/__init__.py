"""What all GPU kernels share: launching, running moments and sorting."""

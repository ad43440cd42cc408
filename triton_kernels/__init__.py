"""GPU kernels and their launch plans. Private; installed as `torchframes.triton_kernels`."""

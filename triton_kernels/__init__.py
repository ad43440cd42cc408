"""GPU kernels and their launch plans. Private; installed as `torchframes.triton_kernels`.

Importing the package, or `layout`, does not import Triton.
"""

"""What all CPU kernels share: the compiler, SIMD vectors, copies and threads."""

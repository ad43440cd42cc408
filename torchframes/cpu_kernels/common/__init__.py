"""What all CPU kernels share: the compiler, SIMD vectors, copies, scratch memory and threads."""

"""The `cuda` backend: Triton kernels, none of which waits for the host, so that a whole step fits in a CUDA graph."""

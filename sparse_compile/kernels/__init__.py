"""GPU kernels, one a file, and the JIT that builds and launches them."""

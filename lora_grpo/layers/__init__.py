"""How each kind of layer computes a shared token once, and the kernels under that."""

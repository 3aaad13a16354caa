"""ConvStencil's kernels, and the Ising model."""

"""The Triton kernels of the layers. Importing a module of this package imports Triton."""

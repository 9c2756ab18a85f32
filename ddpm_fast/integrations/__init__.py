"""The fused kernels inside other libraries' objects. Importing this imports none of those libraries."""

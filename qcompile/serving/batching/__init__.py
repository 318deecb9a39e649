"""Runs transformers' continuous batching on the paged kernels. Its scheduler owns the blocks."""

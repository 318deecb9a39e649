"""Our loop for greedy search and sampling, which `generate()` runs in place of transformers'."""

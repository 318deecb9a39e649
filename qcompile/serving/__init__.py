"""Generation and serving: the paged cache, and the glue to transformers."""

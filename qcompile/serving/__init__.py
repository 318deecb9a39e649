"""Generation and serving: the paged cache, the glue to transformers, and export."""

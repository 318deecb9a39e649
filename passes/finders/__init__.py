"""Each finder recognizes one kind of canonical node by its structure."""

"""What a graph assumes of the Python objects around it, as data that can be checked and stored."""

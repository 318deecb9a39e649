"""The kernel interface, selection, and one module or folder per provider."""

"""A program: a list of steps over numbered values, as plain data.

It holds no closure, tensor or address, so it can be stored, checked, and run by any provider.
docs/architecture.md defines the terms.
"""

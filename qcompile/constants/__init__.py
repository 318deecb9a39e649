"""Folds each weight into its kernel's constant once, and again only when it changes."""

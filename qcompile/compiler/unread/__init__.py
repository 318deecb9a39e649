"""Skips the tokens whose results nobody reads. The results that are read keep their bits."""

from .skipping import skip_unread_rows as skip_unread_rows

"""Reaches into Dynamo while it traces: to trace less, and to read what it found as data."""

"""The canonical nodes, and the tools to read and edit a graph."""

"""A model's weights: which are linear layers, their packed constants, and when they change."""

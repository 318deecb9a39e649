"""What runs where, why, how accurately and how fast."""

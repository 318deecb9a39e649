"""What other libraries load as their plug-in."""

"""What the bits mean. Each format's plain PyTorch code is the reference for every kernel."""

"""`qcompile.export`, and the operators in `torch.ops.qcompile`."""

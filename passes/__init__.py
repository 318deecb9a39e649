"""Graph in, graph out: finds linear layers and attention, and fuses what lies around them.

The passes know no device and no kernel. They expect each node's fake value in
`meta["example_value"]`, `meta["writes"]` on the calls that overwrite an argument, and
`meta["weight"]` and `meta["buffer"]` on the inputs that are a model's own tensors.
"""

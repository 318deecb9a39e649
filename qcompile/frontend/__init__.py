"""From a model to its graphs: `qcompile.compile`, the `forward` that it installs, and Dynamo."""

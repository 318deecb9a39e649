"""Every use of torch's private interfaces. tests/torch_internals/ pins their behaviour.

Dynamo is imported inside the functions, which keeps `import qcompile` fast.
"""

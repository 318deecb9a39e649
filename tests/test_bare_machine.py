from support import run_process


def test_it_runs_without_a_compiler_a_writable_home_or_transformers():
    assert run_process("bare_install.py", PATH="", HOME="/proc/absent").endswith("done")

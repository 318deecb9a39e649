from pathlib import Path

import pytest
from support import run_ranks


@pytest.mark.parametrize("check", ["parallelize_module", "tp_plan", "ddp", "fsdp"])
def test_two_processes_agree_with_one(check, tmp_path):
    assert run_ranks(Path(__file__).with_name("ranks.py"), check, tmp_path).endswith("passed")

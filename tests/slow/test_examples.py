import re
from pathlib import Path

import pytest
from support import run_process, run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("embedding_search.py", "Moon"),
        ("chat.py", "(?s)Paris.*Rome"),
        ("train_export_serve.py", "praise"),
    ],
)
def test_an_example_gives_the_right_answer(script, expected):
    assert re.search(expected, run_process(EXAMPLES / script))


def test_the_tensor_parallel_example_runs_quantized():
    assert re.search(
        r"(?s)100.0% of weights.*float: 1\.\d%", run_ranks(EXAMPLES / "tensor_parallel.py")
    )

import re
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parents[2]
SAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, samples in SAMPLES.items() if samples])
def test_a_pages_samples_run_in_order(page, tmp_path):
    code = "\n".join(["import os, sys; os.chdir(sys.argv[1])", *SAMPLES[page], "print('done')"])
    assert run_python(code, tmp_path).endswith("done")

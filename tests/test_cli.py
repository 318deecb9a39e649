"""The `qcompile` command."""

import json
import subprocess
import sys

import pytest
import torch
from support import mlp

import qcompile
from qcompile.cli import main

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def command(capsys):
    def run(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_bench_gives_times_error_and_coverage(command):
    result = command("bench", "--length", 16)
    assert result["speedup"] == result["eager_ms"] / result["qcompile_ms"]
    assert 0 < result["error"] < 0.05
    assert result["report"]["coverage"] > 0.95


def test_explain_takes_options_and_audits(command):
    report = command("explain", MINILM, "--length", 16, "--audit", "-o", "skip=pooler")
    assert [site["name"] for site in report["sites"] if not site["kernel"]] == ["pooler.dense"]
    assert all(0 < site["error"] < 0.1 for site in report["sites"] if site["kernel"])


def test_doctor_gives_each_kernels_reason(command, monkeypatch):
    monkeypatch.setenv("QCOMPILE_ISA", "portable")
    kernels = {kernel["name"]: kernel for kernel in command("doctor")["kernels"]}
    assert kernels["cpu_w8a8_portable"]["available"]
    assert all(bool(kernel["reason"]) != kernel["available"] for kernel in kernels.values())
    assert not kernels["cpu_w8a8_avx2"]["available"]


def test_cache_clear_removes_only_entries(command, tmp_path):
    qcompile.compile(mlp(), cache_dir=tmp_path)(torch.randn(5, 64))
    (tmp_path / "notes.txt").write_text("mine")
    assert command("cache", "info", "--dir", tmp_path)["entries"] == 3  # Two weights and a plan.
    command("cache", "clear", "--dir", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_wrong_option_is_one_line(capsys):
    assert main(["explain", MINILM, "-o", "wieght_dtype=int8"]) == 1
    assert "did you mean weight_dtype" in capsys.readouterr().err


def test_it_runs_as_a_module():
    text = subprocess.check_output([sys.executable, "-m", "qcompile", "doctor"], text=True)
    assert f"torch {torch.__version__.partition('+')[0]}" in text

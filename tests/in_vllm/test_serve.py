"""`vllm serve`, on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import tokenizers
import torch
import transformers
from engines import INT8_ERROR, PROMPTS, VOCABULARY, error_of, tiny


@contextlib.contextmanager
def server(folder, log, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *flags.split()]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    variables = os.environ | {"QCOMPILE_LOG": "info", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=variables) as process,
    ):
        try:
            deadline = time.monotonic() + 900
            while "startup complete" not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        finally:
            process.terminate()


def test_two_processes_serve_a_float_checkpoint(tmp_path):
    model, folder, log = tiny("qwen2_moe"), tmp_path / "model", tmp_path / "log"
    model.save_pretrained(folder)
    words = tokenizers.models.BPE({f"t{token}": token for token in range(VOCABULARY)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    flags = f"""--quantization qcompile --tensor-parallel-size 2 --dtype float32 --enforce-eager
        --kv-cache-memory-bytes {2**24} --logprobs-mode raw_logits --max-logprobs {VOCABULARY}
        --return-tokens-as-token-ids"""
    with server(folder, log, flags) as client:
        answer = client.completions.create(
            model=str(folder), prompt=PROMPTS, max_tokens=1, temperature=0, logprobs=VOCABULARY
        )
    scores = [choice.logprobs.top_logprobs[0] for choice in answer.choices]
    logits = [[row[f"token_id:{token}"] for token in range(VOCABULARY)] for row in scores]
    assert error_of(torch.tensor(logits), model) < INT8_ERROR
    for layer in ("layers.1.self_attn.o_proj", "layers.1.mlp.experts", "lm_head"):
        assert log.read_text().count(f"{layer} runs on cpu_w8a8") == 2

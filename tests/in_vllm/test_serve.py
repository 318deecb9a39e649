"""`vllm serve`, whose engine and worker are processes that each load the plugin."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
PATIENCE = 600
"""Seconds for the server to start."""
VLLMS_DEFAULTS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_ALLOW_INSECURE_SERIALIZATION": "0"}
"""The other tests change these, to reach into the model."""


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def is_ready(client):
    try:
        return bool(client.models.list())
    except openai.APIConnectionError:
        return False


@contextlib.contextmanager
def server(log, *arguments, **environment):
    """Gives a client."""
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", *arguments]
    command += ["--host", HOST, "--port", str(port)]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(
        base_url=f"http://{HOST}:{port}/v1", api_key="-", max_retries=0, http_client=direct
    )
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | environment
        ) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_ready(client):
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield client
        finally:
            process.terminate()


def test_the_server_answers_on_our_kernels(tmp_path):
    log = tmp_path / "log"
    flags = (
        "--quantization qcompile --enforce-eager --max-model-len 128 --kv-cache-memory-bytes 16M"
    )
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with server(log, MODEL, *flags.split(), QCOMPILE_LOG="info", **VLLMS_DEFAULTS) as client:
        reply = client.chat.completions.create(
            model=MODEL, messages=question, max_tokens=12, temperature=0
        )
    assert "Paris" in reply.choices[0].message.content
    # Four in each block, and the output layer.
    layers = 4 * transformers.AutoConfig.from_pretrained(MODEL).num_hidden_layers + 1
    assert log.read_text().count(" runs on cpu_w8a8") == layers

"""Runs `qcompile serve` on loopback, for a small model with a real tokenizer."""

import contextlib
import re
import subprocess
import sys

import pytest
import torch
import transformers
from generation import llama

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")

LIMIT = 256


def save_model(folder):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = llama(num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=LIMIT)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def server(name, *arguments):
    """Gives the process and a client."""
    command = [sys.executable, "-m", "qcompile", "serve", name, "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            (url,) = re.findall(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield (
                process,
                openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=direct),
            )
        finally:
            process.terminate()


def ask(client, name, text, **settings):
    """The answer to one message, and why it ended."""
    messages = [{"role": "user", "content": text}]
    reply = client.chat.completions.create(model=name, messages=messages, **settings)
    if not settings.get("stream"):
        return reply.choices[0].message.content, reply.choices[0].finish_reason
    choices = [chunk.choices[0] for chunk in reply]
    return "".join(x.delta.content or "" for x in choices), choices[-1].finish_reason

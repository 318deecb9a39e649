"""Prefill and decoding on an NVIDIA GPU, on random weights of real models' sizes.

The peers are eager bfloat16, and Inductor with CUDA graphs on a static cache. Each ratio says how
many times as fast qcompile is. Nothing is downloaded.
"""

import argparse
import copy
import functools
import json

import torch
import transformers

import qcompile
from qcompile.cli.timing import alternate

NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SIZES = {"1b": (2048, 8192, 16, 32), "8b": (4096, 14336, 32, 32)}
"""Those of Llama 3."""
PREFILL_TOKENS, PROMPT_TOKENS, NEW_TOKENS = 2048, 32, 64


def random_llama(sizes, device):
    settings = {"num_key_value_heads": 8, "vocab_size": 128256, "eos_token_id": None}
    config = transformers.LlamaConfig(**settings | sizes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def twin(model):
    """Another model on the same float weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def prefill(model, tokens):
    """Reading the result waits for the GPU."""
    return lambda: model(tokens, use_cache=False, logits_to_keep=1).logits.sum().item()


def decode(model, tokens, new, **settings):
    return lambda: model.generate(tokens, max_new_tokens=new, do_sample=False, **settings).tolist()


def compare(work, peers, ours):
    calls = peers | ours
    for call in calls.values():
        # CUDA graphs are recorded in the second or third call.
        for _ in range(3):
            call()
    seconds = alternate(calls, rounds=5)
    for name in ours:
        ratios = ", ".join(f"{seconds[peer] / seconds[name]:.2f}x {peer}" for peer in peers)
        print(f"{work}, {name}: {seconds[name] * 1e3:.1f} ms, {ratios}", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="8b", choices=SIZES)
    parser.add_argument("--config", type=json.loads, default={}, help="other sizes, as JSON")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU")
        print(torch.cuda.get_device_name(), "with torch", torch.__version__)

    sizes = dict(zip(NAMES, SIZES[options.model], strict=True)) | options.config
    eager = random_llama(sizes, options.device)
    inductor = twin(eager)
    ours = {name: qcompile.compile(twin(eager), weight_dtype=name) for name in ("int8", "int4")}
    prompt = functools.partial(torch.randint, eager.config.vocab_size, device=options.device)

    tokens = prompt((1, PREFILL_TOKENS))
    compiled = torch.compile(inductor, mode="reduce-overhead")
    peers = {"eager": prefill(eager, tokens), "Inductor": prefill(compiled, tokens)}
    compare(f"prefill of {PREFILL_TOKENS}", peers, {"int8": prefill(ours["int8"], tokens)})

    tokens = prompt((1, PROMPT_TOKENS))
    peers = {
        "eager": decode(eager, tokens, NEW_TOKENS),
        # With a static cache, transformers compiles each step with CUDA graphs.
        "Inductor": decode(inductor, tokens, NEW_TOKENS, cache_implementation="static"),
    }
    calls = {name: decode(model, tokens, NEW_TOKENS) for name, model in ours.items()}
    compare(f"decoding of {NEW_TOKENS}", peers, calls)


if __name__ == "__main__":
    main()

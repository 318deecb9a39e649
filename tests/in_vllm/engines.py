"""Tiny random models, and vLLM's engines for them."""

import contextlib

import torch
import transformers
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

VOCABULARY = 300
"""vLLM pads it to a multiple of 64."""
PROMPTS = [[5], [7, 200, 13], list(range(20, 60))]
INT8_ERROR = 0.04
"""Of two layers and the output layer, each of which rounds both of its operands."""

_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "max_position_embeddings": 128, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05,
}  # fmt: skip
_LLAMA = {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32}
ARCHITECTURES = {
    "llama": dict(_LLAMA, tie_word_embeddings=True, attention_bias=True),
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 256},
    "gemma": _LLAMA,
    "mixtral": dict(_LLAMA, num_local_experts=4, num_experts_per_tok=4),
    "qwen2_moe": dict(
        _LLAMA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
    ),
}  # fmt: skip


def tiny(architecture, seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        architecture, **_SIZES, **ARCHITECTURES[architecture]
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


@contextlib.contextmanager
def engine(folder, **arguments):
    defaults = {
        "quantization": "qcompile",
        "dtype": "float32",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "max_model_len": 128,
        "max_num_batched_tokens": 128,
        "max_num_seqs": 4,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 2**24,
        "logprobs_mode": "raw_logits",
        "max_logprobs": VOCABULARY,
    }
    llm = vllm.LLM(str(folder), **defaults | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def logits(llm):
    """Those of the token after each prompt."""
    settings = vllm.SamplingParams(max_tokens=1, temperature=0, logprobs=VOCABULARY)
    answers = llm.generate([{"prompt_token_ids": x} for x in PROMPTS], settings, use_tqdm=False)
    scores = [answer.outputs[0].logprobs[0] for answer in answers]
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in scores])


@torch.no_grad()
def error(llm, model):
    """Relative to a transformers model."""
    # vLLM runs GPT-NeoX on transformers' class, which it changes to read this attribute.
    model.base_model.do_not_compile = True
    expected = torch.stack([model(torch.tensor([x])).logits[0, -1] for x in PROMPTS])
    return float((logits(llm) - expected).norm() / expected.norm())


def kernels(model):
    """Of a model of vLLM's, by the last name of each layer that is packed."""
    found = {}
    for layer in model.modules():
        packer = getattr(getattr(layer, "quant_method", None), "packer", None)
        if packer is not None and packer.kernels:
            found[packer.name.rpartition(".")[2]] = {kernel.format for kernel in packer.kernels}
    return found

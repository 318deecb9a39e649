"""GGUF files that the gguf package writes, read beside transformers' own dequantizing loader."""

import struct

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from support import as_written, error, run_python, tiny

import qcompile
from qcompile.checkpoints.gguf.types import QUANTIZED

IDS = torch.arange(3, 27).view(2, 12)
HALVES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
"""Where a block has its float16 factors, for the types that the package cannot round to."""


def blocks(values, name):
    kind = gguf.GGMLQuantizationType[name]
    if name not in HALVES:
        return gguf.quantize(values, kind)
    data = torch.randint(256, (values.size // 256, gguf.GGML_QUANT_SIZES[kind][1])).byte()
    for start, size in zip(HALVES[name], (4e-5, 3e-4), strict=False):
        data[:, start : start + 2] = (size * torch.rand(len(data), 1)).half().view(torch.uint8)
    return data.view(*values.shape[:-1], -1).numpy()


def tensors_of(model, architecture):
    """Under GGUF's names, with rows and norms as llama.cpp's converter leaves them."""
    (kind,) = (k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    for name, x in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            block = name.split(".")[2]
            yield from zip(
                (f"blk.{block}.ffn_{n}_exps.weight" for n in ("gate", "up")),
                x.chunk(2, 1),
                strict=True,
            )
            continue
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            x = x.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        x = x + 1 if architecture.startswith("gemma") and "norm" in name else x
        name = name if name.endswith(("weight", "bias")) else f"{name}.weight"
        yield names.get_name(name, (".weight", ".bias")), x.squeeze(0)


def write(path, model, architecture, type_of, settings=None, extra=()):
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    usual = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": 10000.0,
    }
    for key, value in (usual | (settings or {})).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_token_list([f"t{number}" for number in range(config.vocab_size)])
    for name, x in (*tensors_of(model, architecture), *extra):
        kind = type_of(name) if x.dim() > 1 and "gate_inp" not in name else "F32"
        data = blocks(np.ascontiguousarray(x.detach().numpy()), kind)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def small(kind="LlamaForCausalLM", **settings):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 2}
    return tiny(getattr(transformers, kind), **sizes | {"num_hidden_layers": 1} | settings)


@pytest.mark.parametrize("name", [*QUANTIZED, "mixed"])
def test_each_type_keeps_its_values_and_its_size(tmp_path, name):
    def type_of(tensor):
        mixed = "Q6_K" if tensor.split(".")[-2] in ("attn_v", "ffn_down", "output") else "Q4_K"
        return mixed if name == "mixed" else name

    path = write(tmp_path / "m.gguf", small(tie_word_embeddings=name != "mixed"), "llama", type_of)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    loaded = qcompile.load(path)
    assert sum(x.nbytes for x in loaded.parameters()) < 1.2 * path.stat().st_size
    assert error(loaded(IDS).logits, expected(IDS).logits) < 0.03
    assert qcompile.explain(loaded).coverage == 1
    loaded.save_pretrained(tmp_path / "own")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "own")
    assert torch.equal(as_written(again, IDS).logits, as_written(loaded, IDS).logits)
    torch.testing.assert_close(
        loaded.dequantize().state_dict(), expected.state_dict(), rtol=0, atol=0
    )


MOE = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
EXPERTS = {"expert_count": 3, "expert_used_count": 3, "expert_feed_forward_length": 64}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
WINDOWS = {"attention.key_length": 32, "attention.sliding_window": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    ("architecture", "kind", "config", "settings"),
    [
        ("qwen2", "Qwen2", {"rope_scaling": YARN}, {
            "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 8,
        }),
        ("qwen3", "Qwen3", {"head_dim": 32}, {"attention.key_length": 32}),
        ("qwen2moe", "Qwen2Moe", MOE | {"shared_expert_intermediate_size": 96},
            EXPERTS | {"expert_shared_feed_forward_length": 96}),
        ("qwen3moe", "Qwen3Moe", MOE | {"norm_topk_prob": True}, EXPERTS),
        ("gemma2", "Gemma2", GEMMA | {"final_logit_softcapping": 2.0},
            WINDOWS | {"final_logit_softcapping": 2.0}),
        ("gemma3", "Gemma3", GEMMA | {"num_hidden_layers": 6, "rope_scaling": {
            "rope_type": "linear", "factor": 8.0,
        }}, WINDOWS | {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0}),
        ("phi3", "Phi3", {"pad_token_id": 0}, {"attention.sliding_window": 0}),
    ],
)  # fmt: skip
def test_an_architecture_computes_what_its_float_model_does(
    tmp_path, architecture, kind, config, settings
):
    model = small(f"{kind}ForCausalLM", initializer_range=0.06, **config)
    for x in (x for x in model.parameters() if x.dim() > 1 and x.shape[-2] > 3):
        kind = gguf.GGMLQuantizationType.Q8_0
        x.copy_(torch.from_numpy(gguf.dequantize(blocks(x.detach().numpy(), "Q8_0"), kind)))
    path = write(tmp_path / "m.gguf", model, architecture, lambda _: "Q8_0", settings)
    loaded = qcompile.load(tmp_path, gguf_file=path.name, activation_scheme="none")
    assert sum(x.nbytes for x in loaded.parameters()) < 1.2 * path.stat().st_size
    assert error(as_written(loaded, IDS).logits, model(IDS).logits) < 0.002


def test_llama_3s_rotary_factors_count_and_others_are_refused(tmp_path):
    scaling = {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    scaled = small(
        max_position_embeddings=2**17,
        rope_scaling=scaling | {"original_max_position_embeddings": 8192},
    )
    expected = scaled.model.rotary_emb.inv_freq
    factors = small().model.rotary_emb.inv_freq / expected
    path = write(
        tmp_path / "m.gguf", scaled, "llama", lambda _: "F16", {}, [("rope_freqs.weight", factors)]
    )
    torch.testing.assert_close(qcompile.load(path).model.rotary_emb.inv_freq, expected)
    write(path, scaled, "llama", lambda _: "F16", {}, [("rope_freqs.weight", factors.flip(0))])
    with pytest.raises(ValueError, match=r"rope_freqs\.weight scales the rotary embedding"):
        qcompile.load(path)


@pytest.mark.parametrize(
    ("architecture", "name", "settings", "message"),
    [
        ("llama", "TQ2_0", {}, r"tensor token_embd\.weight is TQ2_0, which is not"),
        ("granite", "Q8_0", {}, "architecture 'granite' is not"),
        ("llama", "Q8_0", {"logit_scale": 2.0}, r"llama\.logit_scale=2\.0 is not"),
        ("llama", "Q8_0", {"block_count": 2}, r"layers\.1\.\S+ is missing"),
        ("llama", "Q8_0", {"feed_forward_length": 256}, r"blk\.0\.ffn_\w+\.weight has shape"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, architecture, name, settings, message):
    path = write(tmp_path / "m.gguf", small(), architecture, lambda _: name, settings)
    with pytest.raises(ValueError, match=message):
        qcompile.load(path)


def test_a_damaged_file_is_refused(tmp_path):
    whole = (path := write(tmp_path / "m.gguf", small(), "llama", lambda _: "Q4_0")).read_bytes()
    for data, message in (
        (whole[:-100], r"ends before tensor output\.weight does"),
        (whole[:300], "ends within its header"),
        (whole[:8] + struct.pack("<Q", 2**60) + whole[16:], "has a count of"),
        (b"version https://git-lfs", "no little-endian GGUF file"),
    ):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            qcompile.load(path)


def test_a_loaded_model_takes_little_more_memory_than_its_file(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16}
    model = small(**sizes, num_hidden_layers=12, vocab_size=16384, tie_word_embeddings=True)
    path = write(tmp_path / "large.gguf", model, "llama", lambda _: "Q4_K")
    qcompile.load(path).save_pretrained(tmp_path / "own")
    code = """
        import pathlib, re, sys, qcompile
        def memory(name):
            status = pathlib.Path("/proc/self/status").read_text()
            return 1024 * int(re.search(name + r":\\s*(\\d+)", status)[1])
        models = [qcompile.load(sys.argv[1])]
        for source in sys.argv[2:]:
            pathlib.Path("/proc/self/clear_refs").write_text("5")
            before = memory("VmRSS")
            models.append(qcompile.load(source))
            print(memory("VmRSS") - before, memory("VmHWM") - before)
    """
    first = write(tmp_path / "small.gguf", small(), "llama", lambda _: "Q4_K")
    lines = run_python(code, first, path, tmp_path / "own").splitlines()
    for line, file in zip(lines, (path, tmp_path / "own/qcompile.safetensors"), strict=True):
        held, peak = (int(size) / file.stat().st_size for size in line.split())
        assert held < 1.3
        assert peak < 1.5


def test_a_file_on_the_hub_is_refused_from_its_header(tmp_path, monkeypatch):
    path = write(tmp_path / "m.gguf", small(), "llama", lambda _: "TQ2_0")
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", lambda *_, **__: path.open("rb"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    with pytest.raises(ValueError, match="is TQ2_0"):
        qcompile.load("someone/model", gguf_file="m.gguf")

"""The rewrites alone change nothing, on small instances of many transformers architectures."""

import pytest
import torch
import transformers
from support import FLOAT, compiled, error, programs, rewritten, tiny

import qcompile
from qcompile.program.steps.attention import Attention
from qcompile.program.steps.linear import Linear

DECODER = {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
SEQ2SEQ = {
    "encoder_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "pad_token_id": 0,
}
IMAGE = {"image_size": 32, "patch_size": 8}
MOE = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
WINDOW = {"sliding_window": 8}

# The model's class, its settings, and how many linear and attention sites it has.
ARCHITECTURES = [
    ("LlamaModel", DECODER, 14, 2),
    ("Qwen2Model", DECODER, 14, 2),
    ("Qwen3Model", DECODER, 14, 2),
    ("GemmaModel", DECODER, 14, 2),
    ("Gemma2Model", DECODER | WINDOW, 14, 2),
    ("Gemma3TextModel", DECODER | WINDOW, 14, 2),
    ("MistralModel", DECODER | WINDOW, 14, 2),
    ("MixtralModel", DECODER | {"num_local_experts": 4}, 10, 2),
    ("Qwen3MoeModel", DECODER | MOE | {"num_experts": 4, "norm_topk_prob": True}, 10, 2),
    ("GptOssModel", DECODER | WINDOW | MOE | {"num_local_experts": 4}, 10, 2),
    ("GraniteModel", DECODER | {"residual_multiplier": 0.3, "embedding_multiplier": 2.0}, 14, 2),
    ("CohereModel", DECODER, 14, 2),
    ("GlmModel", DECODER, 14, 2),
    ("GPTJModel", {"rotary_dim": 8}, 12, 2),
    ("BloomModel", {}, 8, 2),
    ("FalconModel", {}, 8, 2),
    ("PhiModel", {}, 12, 2),
    ("Phi3Model", DECODER, 10, 2),
    ("Olmo2Model", DECODER, 14, 2),
    ("GPTNeoXModel", {}, 8, 2),
    ("GPT2Model", {}, 8, 2),
    ("OPTModel", {"ffn_dim": 128, "word_embed_proj_dim": 64}, 12, 2),
    ("BertModel", {}, 13, 2),
    ("RobertaModel", {}, 13, 2),
    ("DistilBertModel", {"hidden_dim": 128}, 12, 2),
    ("ModernBertModel", {"pad_token_id": 0, "local_attention": 8}, 10, 2),
    ("DebertaV2Model", {}, 12, 2),
    ("DebertaV2Model", {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, 16, 2),
    ("T5Model", {"d_kv": 16, "d_ff": 128, "num_decoder_layers": 2}, 32, 6),
    ("BartModel", SEQ2SEQ, 32, 6),
    ("WhisperModel", SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 20}, 32, 6),
    ("ViTModel", IMAGE, 13, 2),
    ("CLIPVisionModel", IMAGE, 12, 2),
    ("CLIPTextModel", {}, 12, 2),
]

PROGRAMS = {("DebertaV2Model", 16): 3}
"""How many native programs a forward pass takes, where that is not one.

DeBERTa's relative positions are products of two activations, which no step computes.
"""


def inputs_for(model):
    ids = torch.randint(3, 256, (2, 21))
    inputs = {
        "pixel_values": {"pixel_values": torch.randn(2, 3, 32, 32)},
        "input_features": {"input_features": torch.randn(2, 8, 40)},
        "input_ids": {
            "input_ids": ids,
            "attention_mask": (torch.arange(21) < torch.tensor([[21], [17]])).long(),
        },
    }[model.main_input_name]
    return inputs | ({"decoder_input_ids": ids[:, :9]} if model.config.is_encoder_decoder else {})


def perturbed(model):
    """Fresh norms and biases are ones and zeros, which would hide faults."""
    for weight in model.parameters():
        weight.add_(0.05 * torch.randn_like(weight))
    return model


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("name", "settings", "linears", "attentions"), ARCHITECTURES, ids=[a[0] for a in ARCHITECTURES]
)
def test_rewrites_match_eager(name, settings, linears, attentions, attention):
    model_class = getattr(transformers, name)
    if attention == "sdpa" and not model_class._supports_sdpa:
        pytest.skip("transformers has only eager attention for it")
    model = perturbed(tiny(model_class, **settings, attn_implementation=attention))
    inputs = inputs_for(model)
    expected = model(**inputs)[0]
    torch.testing.assert_close(
        compiled(model, **FLOAT)(**inputs)[0], expected, rtol=1e-4, atol=1e-4
    )
    assert (len(rewritten(model)), len(rewritten(model, "attention"))) == (linears, attentions)
    if attention == "sdpa" or not model_class._supports_sdpa:
        assert 0 < error(compiled(model)(**inputs)[0], expected) < 0.05
        (outline,) = qcompile.explain(model).outlines
        assert outline.programs == PROGRAMS.get((name, linears), 1), outline
        steps = [step for program in programs(model) for step in program.steps]
        assert sum(isinstance(step, Attention) for step in steps) == attentions
        fused = [step for step in steps if isinstance(step, Linear)]
        assert any(step.norm for step in fused) or name == "Olmo2Model"
        assert any(b.activation != "none" or b.residual for step in fused for b in step.branches)

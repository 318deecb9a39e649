"""Two questions of training: does `quantize_training` help, and what survives merging a LoRA?"""

import copy

import torch
import transformers
from speed import SMOL

import qcompile
from qcompile.cli import samples
from qcompile.formats import rounding
from qcompile.formats.table import choose_format

TEXT = torch.tensor(list(samples.prose().encode()))
WINDOWS = TEXT[: len(TEXT) // 64 * 64].view(-1, 64)
SEEN, HELD_OUT = WINDOWS[: -len(WINDOWS) // 10], WINDOWS[-len(WINDOWS) // 10 :]


def train(model, steps, rate, seed):
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    for _ in range(steps):
        batch = SEEN[torch.randint(len(SEEN), (16,), generator=generator)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


@torch.no_grad()
def loss(model):
    return float(model(HELD_OUT, labels=HELD_OUT).loss)


def quantized_training():
    """A byte-level model of Python's language reference, trained on from one float model."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False)
    start = train(transformers.LlamaForCausalLM(config), 800, 5e-3, 0)
    for seed in (1, 2):
        plain = train(copy.deepcopy(start), 250, 1e-3, seed)
        aware = qcompile.compile(copy.deepcopy(start), weight_dtype="int4", quantize_training=True)
        print(
            f"held-out loss: float {loss(plain):.4f}, "
            f"int4 afterwards {loss(qcompile.compile(plain, weight_dtype='int4')):.4f}, "
            f"int4 in training {loss(train(aware, 250, 1e-3, seed)):.4f}"
        )


@torch.no_grad()
def merging():
    """A random update of rank 8 to one layer of SmolLM2-135M, by its size against the weight."""

    def served(weight):
        return rounding.dequantize(
            rounding.quantize(weight, choose_format("int8", None, weight.shape[1]))
        )

    weight = samples.load_model(SMOL("135M")).model.layers[15].self_attn.q_proj.weight
    direction = torch.randn(len(weight), 8) @ torch.randn(8, weight.shape[1])
    for size in (1e-4, 1e-3, 1e-2, 1e-1):
        update = direction * size * weight.norm() / direction.norm()
        change = served(weight + update) - served(weight)
        kept = (change * update).sum() / update.square().sum()
        noise = (change - update).norm() / update.norm()
        print(f"update of {size:.2%}: {kept:.0%} kept, with noise of {noise:.2f} times its size")


if __name__ == "__main__":
    merging()
    quantized_training()

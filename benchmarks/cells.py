"""The sweep's cells: a model, a job for it, and the interface through which qcompile takes it."""

import itertools
import tempfile
from typing import NamedTuple

import engines
import sentence_transformers
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn

import qcompile
from qcompile.cli import samples

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT2, VIT = "openai-community/gpt2", "google/vit-base-patch16-224"
RESNET = "microsoft/resnet-50"
NEW_TOKENS = 32


def mlp(*widths):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*[x for layer in layers for x in (layer, nn.GELU())][:-1])


def llama(layers):
    """With 16 layers it has a billion parameters."""
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=7168, num_hidden_layers=layers, num_attention_heads=16,
        num_key_value_heads=8, max_position_embeddings=8192,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def mixture():
    config = transformers.MixtralConfig(
        hidden_size=768, intermediate_size=1536, num_hidden_layers=4, num_attention_heads=12,
        num_key_value_heads=4, vocab_size=8192,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)


class UNet(nn.Module):
    """Two levels of few channels on a large image, as in denoising."""

    def __init__(self):
        super().__init__()
        self.down, self.middle = self.level(3, 32, 32), self.level(32, 64, 64)
        self.up = self.level(96, 32, 32).append(nn.Conv2d(32, 3, 3, padding=1))

    @staticmethod
    def level(*widths):
        layers = [nn.Conv2d(*pair, 3, padding=1) for pair in itertools.pairwise(widths)]
        norms = [nn.GroupNorm(8, width) for width in widths[1:]]
        return nn.Sequential(
            *[x for pair in zip(layers, norms, strict=True) for x in (*pair, nn.SiLU())]
        )

    def forward(self, pixel_values):
        fine = self.down(pixel_values)
        coarse = F.interpolate(self.middle(F.max_pool2d(fine, 2)), scale_factor=2.0)
        return self.up(torch.cat([coarse, fine], 1))


def classifier(config):
    """With random weights, and batch norms that fit them, so that the values do not die out."""
    model = transformers.AutoModelForImageClassification.from_config(config)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
            module.momentum = 1.0
    model.train()(torch.randn(4, 3, 64, 64))
    return model


RESNET_18 = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
MODELS = {
    "mlp": lambda: mlp(1024, 4096, 1024),
    "small-mlp": lambda: mlp(784, 256, 256, 10),
    "whisper": lambda: samples.load_model("openai/whisper-tiny"),
    "vit": lambda: transformers.AutoModelForImageClassification.from_pretrained(VIT),
    "flan-t5": lambda: samples.load_model("google/flan-t5-small"),
    "gpt2": lambda: samples.load_model(GPT2),
    "reranker": lambda: transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER),
    "minilm": lambda: sentence_transformers.SentenceTransformer(MINILM),
    "distilbert-bf16": lambda: samples.load_model("distilbert/distilbert-base-uncased").bfloat16(),
    "llama-1b": lambda: llama(16),
    "llama-1-layer": lambda: llama(1),
    "mixture": mixture,
    "resnet-50": lambda: transformers.AutoModelForImageClassification.from_pretrained(RESNET),
    "resnet-18": lambda: classifier(transformers.ResNetConfig(**RESNET_18)),
    "mobilenet": lambda: classifier(transformers.MobileNetV2Config()),
    "convnext": lambda: classifier(transformers.ConvNextConfig()),
    "unet": UNet,
    "wav2vec2": lambda: samples.load_model("facebook/wav2vec2-base-960h"),
    "bert": lambda: samples.load_model("google-bert/bert-base-uncased"),
}


def inputs_of(model, batch, length):
    if isinstance(model, nn.Sequential):
        return {"input": torch.randn(batch * length, model[0].in_features)}
    if model.name_or_path:
        return samples.sample_inputs(model, batch, length)
    return {"input_ids": torch.randint(8192, (batch, length)), "use_cache": False}


def texts(count, words):
    """Of uneven lengths, as real ones are."""
    prose = samples.prose().split()
    return [" ".join(prose[i * words :][: words - i * 7 % (words // 2)]) for i in range(count)]


def forward(model, batch, length):
    """A language model gives the logits of its last token, as in a prefill."""
    inputs = inputs_of(model, batch, length)
    if "use_cache" in inputs and not model.config.is_encoder_decoder:
        inputs["logits_to_keep"] = 1
    return lambda model, **_: model(**inputs)


def padded(model, batch, length):
    """The lengths fall evenly to a quarter of the longest."""
    lengths = torch.linspace(length, length // 4, batch).round()
    mask = (torch.arange(length) < lengths[:, None]).long()
    ids = inputs_of(model, batch, length)["input_ids"] * mask
    return lambda model, **_: model(input_ids=ids, attention_mask=mask)


def images(model, batch, side):
    pixels = torch.randn(batch, 3, side, side)
    return lambda model, **_: model(pixel_values=pixels)


def sound(model, batch, length):
    waves = torch.randn(batch, length)
    return lambda model, **_: model(input_values=waves)


def generate(model, batch, length):
    source = inputs_of(model, batch, length)[model.main_input_name]
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    if source.dim() == 2:
        settings["attention_mask"] = torch.ones_like(source)

    def call(model, **peer):
        given = source.to(model.dtype) if source.is_floating_point() else source
        return model.generate(given, **settings, **peer)

    return call


def generate_batch(model, batch, length):
    rows = inputs_of(model, batch, length)["input_ids"].tolist()
    prompts = [row[: length - i * 7 % (length // 2)] for i, row in enumerate(rows)]
    config = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(
        num_blocks=4 * batch, page_size=64, max_batch_tokens=2048
    )
    return lambda model, **_: model.generate_batch(
        prompts, config, continuous_batching_config=sizes, progress_bar=False
    )


def pipeline(model, batch, length):
    name, made = model.name_or_path, {}
    if model.main_input_name == "pixel_values":
        task, parts = "image-classification", {"image_processor": name}
        items = [Image.effect_noise((224, 224), 64).convert("RGB")] * batch
    else:
        task, parts, items = "text-classification", {"tokenizer": name}, texts(batch, length)

    def call(model, **_):
        if model not in made:
            made[model] = transformers.pipeline(task, model, **parts)
        return made[model](items, batch_size=batch)

    return call


def encode(model, batch, length):
    sentences = texts(batch, length)
    return lambda model, **_: model.encode(sentences)


def in_place(model, options):
    model.compile(backend="qcompile", options=options)
    return model


def exported(model, options, inputs):
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        torch.export.save(qcompile.export(model, (), inputs, **options), file.name)
        return torch.export.load(file.name).module()


def with_qcompile(cell, model, options):
    if cell.interface == "export":
        inputs = cell.job(model, cell.batch, cell.length)(lambda **given: given)
        return exported(model, options, inputs)
    return {
        "torch.compile": lambda: torch.compile(model, backend="qcompile", options=options),
        "model.compile": lambda: in_place(model, options),
        "qcompile.compile": lambda: qcompile.compile(model, **options),
        "load": lambda: qcompile.load(model.name_or_path, **options),
    }[cell.interface]()


def with_torchao(cell, model):
    engines.with_torchao(model[0].auto_model if cell.job is encode else model, cell.generates)
    return model


class Cell(NamedTuple):
    model: str
    job: object
    interface: str
    batch: int
    length: int
    variant: str = ""
    """`1-thread`, or an option such as `weight_dtype=int4`."""

    @property
    def generates(self):
        return self.job in (generate, generate_batch)

    def __str__(self):
        words = self.model, self.job.__name__, self.interface, f"{self.batch}x{self.length}"
        return " ".join([*words, self.variant]).strip()


CELLS = [
    Cell("small-mlp", forward, "torch.compile", 1, 1),
    Cell("small-mlp", forward, "qcompile.compile", 1, 1),
    Cell("small-mlp", forward, "qcompile.compile", 256, 1),
    Cell("mlp", forward, "qcompile.compile", 1, 1),
    Cell("mlp", forward, "export", 16, 1),
    Cell("mlp", forward, "torch.compile", 256, 1, "1-thread"),
    Cell("mlp", forward, "torch.compile", 256, 1, "weight_dtype=int4"),
    Cell("mlp", forward, "torch.compile", 256, 1, "weight_dtype=fp8"),
    Cell("mlp", forward, "torch.compile", 1, 8192),
    Cell("whisper", forward, "torch.compile", 1, 32),
    Cell("whisper", generate, "qcompile.compile", 1, 1),
    Cell("vit", forward, "torch.compile", 1, 1, "1-thread"),
    Cell("vit", pipeline, "qcompile.compile", 4, 1),
    Cell("flan-t5", forward, "model.compile", 8, 128),
    Cell("flan-t5", generate, "qcompile.compile", 1, 64),
    Cell("gpt2", forward, "torch.compile", 1, 1024),
    Cell("gpt2", generate, "model.compile", 1, 32),
    Cell("gpt2", generate, "load", 1, 32, "1-thread"),
    Cell("gpt2", generate, "qcompile.compile", 16, 32, "kv_cache_dtype=int8"),
    Cell("gpt2", generate_batch, "qcompile.compile", 16, 32),
    Cell("reranker", forward, "export", 1, 32),
    Cell("reranker", forward, "torch.compile", 256, 32),
    Cell("reranker", pipeline, "qcompile.compile", 8, 64),
    Cell("minilm", encode, "qcompile.compile", 1, 12),
    Cell("minilm", encode, "qcompile.compile", 256, 24),
    Cell("distilbert-bf16", forward, "torch.compile", 2, 512),
    Cell("llama-1b", forward, "qcompile.compile", 1, 256),
    Cell("llama-1b", generate, "qcompile.compile", 1, 16),
    Cell("llama-1-layer", forward, "torch.compile", 1, 8192),
    Cell("mixture", forward, "qcompile.compile", 1, 256),
    Cell("mixture", generate, "qcompile.compile", 1, 16),
    Cell("reranker", padded, "qcompile.compile", 27, 88),
    Cell("reranker", padded, "export", 3, 410),
    Cell("bert", padded, "torch.compile", 5, 52),
    Cell("resnet-50", images, "qcompile.compile", 3, 300),
    Cell("resnet-18", images, "torch.compile", 40, 32),
    Cell("mobilenet", images, "export", 1, 176),
    Cell("convnext", images, "torch.compile", 1, 200),
    Cell("unet", images, "qcompile.compile", 1, 152),
    Cell("wav2vec2", sound, "torch.compile", 2, 27000),
]

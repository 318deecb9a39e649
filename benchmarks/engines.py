"""How each engine is set up. Each returns a function of token ids."""

import torch

NEW_TOKENS = 64


class LastHiddenState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False)[0]


def caller(model, **generation):
    if not hasattr(model, "generate"):
        return model
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return lambda ids: model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths, **generation
    )


def eager(model, ids, folder):
    return caller(model)


def eager_bfloat16(model, ids, folder):
    return caller(model.bfloat16())


def qcompile(model, ids, folder):
    if not hasattr(model, "generate"):
        return torch.compile(model, backend="qcompile")
    import qcompile

    return caller(qcompile.compile(model))


def with_torchao(model, generates):
    """With Inductor and frozen weights: w8a8, or for generation w8a16 in bfloat16, its fastest."""
    from torchao import quantization

    if generates:
        quantization.quantize_(model.bfloat16(), quantization.Int8WeightOnlyConfig())
    else:
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    model.forward = torch.compile(model.forward)


def torchao(model, ids, folder):
    with_torchao(model, hasattr(model, "generate"))
    return caller(model, cache_implementation="static")


def _to_onnx(model, ids, folder):
    torch.onnx.export(model, (ids,), folder / "float.onnx", input_names=["ids"], dynamo=False)
    return folder / "float.onnx"


def onnxruntime(model, ids, folder):
    """Dynamic int8, per channel."""
    import onnxruntime
    from onnxruntime import quantization

    quantization.quantize_dynamic(
        _to_onnx(model, ids, folder),
        folder / "int8.onnx",
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        weight_type=quantization.QuantType.QInt8,
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "int8.onnx", settings)
    return lambda ids: torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])


def openvino(model, ids, folder):
    """Static int8 for a fixed shape, calibrated on the very input that is timed."""
    import nncf
    import openvino

    network = openvino.convert_model(_to_onnx(model, ids, folder), input=[list(ids.shape)])
    network = nncf.quantize(
        network, nncf.Dataset([ids.numpy()]), subset_size=1, model_type=nncf.ModelType.TRANSFORMER
    )
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.compile_model(network, "CPU", settings).create_infer_request()
    return lambda ids: torch.from_numpy(request.infer(ids.numpy())[0])


ENGINES = {f.__name__: f for f in (qcompile, eager, eager_bfloat16, torchao, onnxruntime, openvino)}

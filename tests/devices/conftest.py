"""These tests run in the environment of `make test-devices`, and need no accelerator."""

import os

import torch

os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

"""`qcompile serve`: transformers' OpenAI-compatible server, on a compiled model.

That server is two processes: one for HTTP and text, and the *engine*, which has the model. Its
classes are private, and this folder has every use of them. tests/test_server.py pins them.
"""

import importlib.util

from ...messages import require

require("transformers", "qcompile serve")
for _library in ("fastapi", "openai", "pydantic", "uvicorn"):
    if importlib.util.find_spec(_library) is None:
        raise ImportError(f"qcompile serve needs {_library}: pip install 'qcompile[serve]'")

"""`qcompile serve`: an OpenAI-compatible server for one model."""

import argparse
from typing import Any

from ..integrations.server.running import serve


def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    serve(arguments.model, arguments.host, arguments.port, dict(arguments.option))
    return {}, "stopped"

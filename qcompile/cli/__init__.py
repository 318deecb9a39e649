"""The `qcompile` command."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from ..parsing import count


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write an option as NAME=VALUE, got {text!r}")
    return name.strip().lower().replace("-", "_"), value


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"a port is a number up to 65535, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    output = argparse.ArgumentParser(add_help=False)
    output.add_argument("--json", action="store_true", help="print JSON instead of text")
    options = argparse.ArgumentParser(add_help=False, parents=[output])
    options.add_argument(
        "-o", "--option", type=_option, action="append", default=[], metavar="NAME=VALUE",
        help="a qcompile option",
    )  # fmt: skip
    model = argparse.ArgumentParser(add_help=False, parents=[options])
    model.add_argument("--batch", type=count, default=1, help="sequences or images (default 1)")
    model.add_argument("--length", type=count, default=128, help="tokens in each (default 128)")
    model.add_argument("--text", type=Path, help="a UTF-8 file to take the tokens from")

    parser = argparse.ArgumentParser("qcompile", description="PyTorch models in int8.")
    commands = parser.add_subparsers(dest="command", required=True)
    name_help = "a Hugging Face name or a folder"
    bench = commands.add_parser("bench", parents=[model], help="time a model beside eager")
    bench.add_argument(
        "model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help=name_help
    )
    bench.add_argument("--profile", action="store_true", help="add the time by kind of step")
    explain = commands.add_parser("explain", parents=[model], help="show each layer's kernel")
    explain.add_argument("model", help=name_help)
    explain.add_argument("--audit", action="store_true", help="add each layer's error")
    quantize = commands.add_parser("quantize", parents=[options], help="save a quantized model")
    quantize.add_argument("model", help=name_help)
    quantize.add_argument("out", type=Path, help="the folder to write")
    quantize.add_argument(
        "--format", choices=["qcompile", "compressed-tensors"], default="qcompile"
    )
    quantize.add_argument("--text", type=Path, help="a UTF-8 file to calibrate 4-bit weights on")
    serve = commands.add_parser("serve", parents=[options], help="answer OpenAI's API over HTTP")
    serve.add_argument("model", help=name_help)
    serve.add_argument("--host", default="127.0.0.1", help="the address (default 127.0.0.1)")
    serve.add_argument("--port", type=_port, default=8000, help="0 for any (default 8000)")
    commands.add_parser("doctor", parents=[output], help="show what this machine can run")
    cache = commands.add_parser("cache", parents=[output], help="inspect or empty cache_dir")
    cache.add_argument("action", choices=["info", "clear"])
    cache.add_argument("--dir", "--cache-dir", help="the folder (default QCOMPILE_CACHE_DIR)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Each command is a module whose `run` returns its result as data and as text."""
    arguments = _parser().parse_args(argv)
    try:
        data, text = importlib.import_module(f".{arguments.command}", __name__).run(arguments)
    except (ImportError, OSError, ValueError) as error:
        print(f"qcompile: {error}", file=sys.stderr)
        return 1
    print(json.dumps(data, indent=2) if arguments.json else text)
    return 0

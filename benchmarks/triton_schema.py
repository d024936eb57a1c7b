"""Triton's published schema of `config.pbtxt`, as NVIDIA's client wheel carries it."""

import functools
import runpy
from pathlib import Path

from google.protobuf import message, text_format

from benchmarks.corpus.downloads import wheel


@functools.cache
def _model_config() -> type[message.Message]:
    # The wheel is only unpacked, since it pins packages that graphfit needs newer.
    module = wheel("tritonclient", "2.76.0") / "tritonclient/grpc/model_config_pb2.py"
    return runpy.run_path(str(module))["ModelConfig"]


def parse_config(path: Path) -> message.Message:
    """An unknown field or a value of the wrong type raises."""
    return text_format.Parse(path.read_text(encoding="utf-8"), _model_config()())

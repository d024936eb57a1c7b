"""LiteRT on the CPU. It is the reference for TFLite, so it takes every op of a model that runs at all."""

from graphfit.engines.contract import engine
from graphfit.graph.quantized import Int8Style
from graphfit.targets.contract import EngineTarget


class LiteRtCpu(EngineTarget):
    name = "litert:cpu"
    device = "cpu"
    formats = ("tflite",)

    def describe(self) -> str:
        return f"LiteRT {engine('litert').version()} with XNNPACK"

    def precisions(self) -> tuple[str, ...]:
        return engine("litert").precisions(self.device)

    def int8_style(self) -> Int8Style:
        # XNNPACK widens its products, so they cannot saturate.
        return Int8Style(integer_ops=True, unsigned=False, weight_bits=8)

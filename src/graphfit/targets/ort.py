"""ONNX Runtime's CPU provider. It is the reference, so it takes every op of a model that runs at all."""

from graphfit.engines import cpu
from graphfit.engines.contract import engine
from graphfit.graph.quantized import Int8Style
from graphfit.targets.contract import EngineTarget


class OrtCpu(EngineTarget):
    name = "ort:cpu"
    device = "cpu"
    dynamic_groups = (32, 128)

    def describe(self) -> str:
        return f"ONNX Runtime {engine('ort').version()}"

    def precisions(self) -> tuple[str, ...]:
        return engine("ort").precisions(self.device)

    def int8_style(self) -> Int8Style:
        # From QDQ nodes, it would first turn MatMul and Add into a Gemm, which then stays in float.
        return Int8Style(integer_ops=True, unsigned=True, weight_bits=7 if cpu.int8_can_saturate() else 8)

    def settings_to_try(self) -> list[dict[str, str]]:
        return [{"session.dynamic_block_base": "4"}]

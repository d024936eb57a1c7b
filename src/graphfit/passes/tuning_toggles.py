"""Toggles for what only a plan can do. They have no steps: the tuner reads them."""

from graphfit.passes.registry import Pass

BFLOAT16 = Pass(
    "auto_mixed_precision_onednn_bfloat16",
    "Given an error budget, let stages compute in bfloat16 where the CPU has it.",
    order=222,
    when="tune",
    aliases=["bfloat16"],
    deprecated=["auto_mixed_precision_mkl"],
)
PIN_TO_HOST = Pass(
    "pin_to_host_optimization",
    "Keep arithmetic on shapes and indices on the CPU, so that it causes no transfers.",
    order=230,
    when="tune",
    aliases=["pin_to_host"],
)
AUTO_PARALLEL = Pass(
    "auto_parallel",
    "Split a batch over replicas where its rows are independent.",
    order=240,
    when="tune",
)

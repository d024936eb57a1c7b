"""Forms: other ways to write a part of a graph, which are faster on some engines and models.

No form is applied on trust. `tune` tries each, and keeps it where it measures faster.
"""

import dataclasses
from collections.abc import Sequence

from graphfit.passes.forms import (
    attention,
    channels_last,
    gates,
    idle_channels,
    pooling,
    residuals,
    slopes,
    upsampling,
    winograd,
)
from graphfit.passes.registry import Pass
from graphfit.passes.tflite import convolutions, resizing, widening
from graphfit.rewrite.rule import Step


@dataclasses.dataclass(frozen=True)
class Form:
    name: str
    summary: str
    hooks: Sequence[Step | str]  # For `run_hooks`. They leave a model that they do not match as it is.
    lossy: bool = False  # Changes results by more than float rounding, so it needs an error budget.
    after_int8: bool = False  # For the finished stage. The others make layers, so they precede calibration.
    saves_work: bool = False  # It can hardly be slower, so a tie in the noise is reason enough.


# The most promising come first.
FORMS: list[Form] = [
    Form(
        "no-idle-channels",
        "Layers lose the channels that training left with next to no weights",
        [idle_channels.drop_idle_channels],
        saves_work=True,
    ),
    Form(
        "plain-upsampling",
        "A transposed convolution whose windows do not overlap becomes a 1x1 convolution and a shuffle",
        [upsampling.upsample_by_conv, upsampling.activate_before_shuffle],
    ),
    Form(
        "neighbouring-pixels",
        "A TFLite convolution with few outputs computes several pixels of a row as its channels",
        [convolutions.compute_neighbours_at_once],
        saves_work=True,
    ),
    Form(
        "absorbed-pads",
        "TFLite layers write the channels of zeros that a Pad would add to their results",
        [widening.absorb_channel_pads],
        saves_work=True,
    ),
    Form(
        "plain-gates",
        "The HardSigmoid of a squeeze-and-excitation block becomes a Clip, which fuses into its layer",
        [gates.clip_for_hard_sigmoid],
        saves_work=True,
    ),
    Form("merged-siblings", "Layers that read one input become one layer", ["scoped_allocator_optimization"]),
    Form(
        "int8-scores",
        "Attention multiplies queries by keys in int8, with steps found at run time",
        [attention.multiply_scores_in_int8],
        lossy=True,
        after_int8=True,
    ),
    Form(
        "carried-residuals",
        "A residual reads the int8 form of its tensor, so that whole blocks stay in int8",
        [residuals.carry_residual],
        lossy=True,
        after_int8=True,
    ),
    Form(
        "channels-last",
        "An input that has its channels last reaches a convolution without being transposed",
        [channels_last.transpose_from_channels_last, channels_last.quantize_before_transpose],
        after_int8=True,
    ),
    Form(
        "keys-in-place",
        "Attention reads its keys without a transposed copy",
        [attention.read_keys_in_place],
        after_int8=True,
    ),
    Form(
        "fused-attention",
        "Attention without a mask becomes one MultiHeadAttention op",
        [attention.fuse_attention],
        after_int8=True,
    ),
    Form(
        "early-pooling",
        "A global maximum is taken ahead of Gelu, HardSwish or Mish",
        [pooling.pool_before_activation],
        after_int8=True,
    ),
    Form(
        "resized-rows",
        "A TFLite image of few channels is resized across, and then down by whole rows",
        [resizing.resize_whole_rows],
        after_int8=True,
    ),
    Form("plain-slopes", "A PRelu runs as arithmetic of its own", [slopes.spell_out_prelu], after_int8=True),
    Form(
        "winograd",
        "A wide float convolution takes half the products or fewer, on tiles of its input",
        [winograd.convolve_by_tiles],
        after_int8=True,
    ),
]

IMPLEMENTATION_SELECTOR = Pass(
    "implementation_selector",
    "Try equivalent forms of the graph, and keep those that measure faster",
    order=290,
    when="tune",
)

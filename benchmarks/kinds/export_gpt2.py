"""Exports GPT-2 with its key-value cache as inputs and outputs: `python export_gpt2.py DESTINATION`."""

import sys

import torch
import transformers

LAYERS, HEADS, HEAD_SIZE = 12, 12, 64
PARTS = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            "openai-community/gpt2", attn_implementation="eager", dtype=torch.float32
        )

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


if __name__ == "__main__":
    past, present = ([f"{side}.{part}" for part in PARTS] for side in ("past_key_values", "present"))
    ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1]])  # Padded, so that the trace keeps it.
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "position_ids", "logits")}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    axes |= {name: {0: "batch", 2: "total"} for name in present}
    torch.onnx.export(
        Step().eval(),
        (ids, mask, ids, *(torch.zeros(2, HEADS, 4, HEAD_SIZE) for _ in PARTS)),
        sys.argv[1],
        input_names=["input_ids", "attention_mask", "position_ids", *past],
        output_names=["logits", *present],
        dynamic_axes=axes | {"attention_mask": {0: "batch", 1: "total"}},
        opset_version=17,
        dynamo=False,
    )

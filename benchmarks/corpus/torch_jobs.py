"""The steps that need torch and transformers: `python torch_jobs.py JOB SOURCE DESTINATION`."""

import re
import sys

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

# From timm's names for a ResNet's weights to those of transformers, in this order.
TIMM_NAMES = {
    r"^(conv|bn)1": r"resnet.embedder.embedder.\1",
    r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
    r"(conv|bn)(\d)": lambda match: f"layer.{int(match[2]) - 1}.{match[1]}",
    r"downsample\.0": "shortcut.conv",
    r"downsample\.1": "shortcut.bn",
    r"\.conv\.": ".convolution.",
    r"\.bn\.": ".normalization.",
    r"^fc": "classifier.1",
}


class FirstOutput(torch.nn.Module):
    """Calls a model by keyword, and returns a plain tensor."""

    def __init__(self, model, input_names):
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.input_names, inputs, strict=True)))[0]


def load(model_class, repository):
    return model_class.from_pretrained(repository, attn_implementation="eager", dtype=torch.float32)


def export(model, example, output_name, path, dynamic_axes=None):
    torch.onnx.export(
        FirstOutput(model, list(example)).eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=[output_name],
        dynamic_axes=dynamic_axes,
        opset_version=17,
        dynamo=False,
    )


def text_classifier(repository, path):
    # The example has padding, so that the trace keeps the mask.
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    example = {"input_ids": mask * 1000, "attention_mask": mask}
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in example} | {"logits": {0: "batch_size"}}
    export(load(transformers.AutoModelForSequenceClassification, repository), example, "logits", path, axes)


def image_classifier(repository, path):
    model = load(transformers.AutoModelForImageClassification, repository)
    export(model, {"pixel_values": torch.zeros(1, 3, 224, 224)}, "logits", path)


def timm_resnet18(repository, path):
    """The same network in transformers, since timm needs a torchvision that matches the build of torch."""
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    for pattern, replacement in TIMM_NAMES.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    model.load_state_dict(weights)
    export(model, {"pixel_values": torch.zeros(1, 3, 224, 224)}, "logits", path)


def text_encoder(repository, path):
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    example = {"input_ids": mask * 1000, "attention_mask": mask, "token_type_ids": mask * 0}
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in (*example, "last_hidden_state")}
    export(load(transformers.AutoModel, repository), example, "last_hidden_state", path, axes)


def image_encoder(repository, path):
    model = load(transformers.AutoModel, repository)
    export(model, {"pixel_values": torch.zeros(1, 3, 224, 224)}, "last_hidden_state", path)


def speech_encoder(repository, path):
    model = load(transformers.WhisperModel, repository).encoder
    export(model, {"input_features": torch.zeros(1, 80, 3000)}, "last_hidden_state", path)


def log_mel(waveforms, path):
    extract = transformers.WhisperFeatureExtractor()
    features = [extract(clip, sampling_rate=16_000).input_features for clip in np.load(waveforms).values()]
    np.save(path, np.asarray(features, np.float32))


if __name__ == "__main__":
    jobs = (text_classifier, text_encoder, speech_encoder, log_mel)
    jobs += (image_classifier, timm_resnet18, image_encoder)
    {job.__name__: job for job in jobs}[sys.argv[1]](*sys.argv[2:])

"""Networks with seeded weights. Batch norms are folded, as a careful user would have them."""

import io
import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, TOKENS, VOCABULARY = 768, 12, 12, 128, 30522
CLASSES, DETECTIONS = 80, 10


def conv(before, after, kernel=1, stride=1, gain=2.0):
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2)
    nn.init.normal_(layer.weight, std=(gain / layer.weight[0].numel()) ** 0.5)
    return layer


class Bottleneck(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        steps = conv(before, width), nn.ReLU(True), conv(width, width, 3, stride), nn.ReLU(True)
        self.body = nn.Sequential(*steps, conv(width, 4 * width, gain=0.1))
        self.shortcut = nn.Identity() if before == 4 * width else conv(before, 4 * width, 1, stride, gain=1)

    def forward(self, x):
        return functional.relu(self.body(x) + self.shortcut(x), inplace=True)


def resnet50():
    layers, before = [conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(before, width, 2 if block == 0 and width > 64 else 1))
            before = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))


class Block(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.norms, self.norm_first = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2)), norm_first

    def attend(self, x, mask):
        heads = (
            layer(x).reshape(x.shape[0], -1, HEADS, WIDTH // HEADS).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        return self.out(functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2))

    def forward(self, x, mask=None):
        if self.norm_first:
            x = x + self.attend(self.norms[0](x), mask)
            return x + self.feed(self.norms[1](x))
        x = self.norms[0](x + self.attend(x, mask))
        return self.norms[1](x + self.feed(x))


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.positions = nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.blocks = nn.ModuleList(Block(norm_first=False) for _ in range(LAYERS))

    def forward(self, ids, mask):
        x = self.norm(self.words(ids) + self.positions)
        bias = (1 - mask[:, None, None, :].to(x.dtype)) * torch.finfo(x.dtype).min
        for block in self.blocks:
            x = block(x, bias)
        return x


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.first = nn.Conv2d(3, WIDTH, 16, 16), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.randn(197, WIDTH) / 10)
        self.blocks = nn.Sequential(*(Block(norm_first=True) for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1000)

    def forward(self, image):
        x = torch.cat([self.first, self.patches(image).flatten(2).transpose(1, 2)], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class Detector(nn.Module):
    """One stage, no anchors: a backbone, a feature pyramid, and for each cell a box and its best score."""

    def __init__(self, width=32):
        super().__init__()

        def unit(before, after, stride=1):
            return nn.Sequential(conv(before, after, 3, stride, gain=2.4), nn.SiLU(True))

        widths = [3, *(width << level for level in range(5))]
        self.levels = nn.ModuleList(
            nn.Sequential(unit(before, after, 2), unit(after, after))
            for before, after in itertools.pairwise(widths)
        )
        self.laterals = nn.ModuleList(conv(before, 4 * width, gain=1) for before in widths[-3:])
        self.heads = nn.ModuleList(
            nn.Sequential(unit(4 * width, 4 * width), conv(4 * width, 4 + CLASSES, gain=0.1))
            for _ in range(3)
        )

    def forward(self, image):
        features = list(itertools.accumulate(self.levels, lambda x, level: level(x), initial=image))[-3:]
        boxes, scores, above = [], [], None
        for level in (2, 1, 0):
            x = self.laterals[level](features[level])
            above = x if above is None else x + functional.interpolate(above, scale_factor=2)
            cells = self.heads[level](above).float()
            rows, columns = (torch.arange(int(n), device=cells.device) + 0.5 for n in cells.shape[2:])
            centers = torch.stack(torch.meshgrid(rows, columns, indexing="ij"))
            reach = functional.softplus(cells[:, :4]) * 4
            corners = torch.cat([centers - reach[:, :2], centers + reach[:, 2:]], 1) * (8 << level)
            boxes.append(corners.flatten(2))
            scores.append(cells[:, 4:].amax(1, keepdim=True).sigmoid().flatten(2))
        return torch.cat(boxes, 2).transpose(1, 2), torch.cat(scores, 2)


def suppression(cells):
    """The detector's post-processing. PyTorch has no op for it, so the peers run it on ONNX Runtime."""
    return onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[1,{cells},4] output_0, float[1,1,{cells}] output_1)
        => (float[1,N,4] boxes, float[1,1,N] scores)
        <int64[1] most = {{{DETECTIONS}}}, float[1] overlap = {{0.5}}, int64 column = {{2}}> {{
            selected = NonMaxSuppression(output_0, output_1, most, overlap)
            kept = Gather<axis = 1>(selected, column)
            boxes = Gather<axis = 1>(output_0, kept)
            scores = Gather<axis = 2>(output_1, kept)
        }}"""
    )


def images(size):
    return lambda rng: {"image": rng.standard_normal((1, 3, size, size), np.float32)}


def text(rng):
    mask = np.arange(TOKENS) < rng.integers(TOKENS // 2, TOKENS + 1)
    return {"ids": rng.integers(VOCABULARY, size=(1, TOKENS)), "mask": mask[None].astype(np.int64)}


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    draw: Callable[[np.random.Generator], dict[str, np.ndarray]]
    tail: onnx.ModelProto | None = None  # Reads the module's outputs.

    def module(self):
        torch.manual_seed(0)
        return self.build().eval().requires_grad_(False)

    def feeds(self, count, seed):
        rng = np.random.default_rng(seed)
        return [self.draw(rng) for _ in range(count)]

    def exported(self, module):
        [feed], file = self.feeds(1, 0), io.BytesIO()
        outputs = [port.name for port in self.tail.graph.input] if self.tail else ["output"]
        with warnings.catch_warnings(action="ignore"):
            inputs = tuple(map(torch.from_numpy, feed.values()))
            names = {"input_names": list(feed), "output_names": outputs}
            torch.onnx.export(module, inputs, file, **names, opset_version=17, dynamo=False)
        model = onnx.load_from_string(file.getvalue())
        return onnx.compose.merge_models(model, self.tail, [(n, n) for n in outputs]) if self.tail else model


def detector(size, width=32):
    cells = sum((size // stride) ** 2 for stride in (8, 16, 32))
    return Network(lambda: Detector(width), images(size), suppression(cells))


NETWORKS = {
    "resnet50": Network(resnet50, images(224)),
    "bert": Network(Bert, text),
    "vit": Network(Vit, images(224)),
    "detector": detector(640),
}

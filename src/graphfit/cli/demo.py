"""`graphfit demo`: sentence embeddings from a public model, tuned on real text."""

import itertools
import logging
import os
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from graphfit.cli.output import JsonFlag
from graphfit.cli.tune import tune_and_save
from graphfit.errors import InputError, first_line

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_QUERIES, _BATCHES, _BATCH_SIZE = 64, 64, 16


def sentences() -> list[str]:
    """Prose from the language reference that every Python installation carries, in a seeded order."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=[.:] )[A-Z][\w ,;'\"()*-]{20,400}\.(?= )", text)))
    random.Random(0).shuffle(found)
    return found


def _feeds(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """What a search service sees: single queries, and padded batches of documents."""
    import numpy as np

    tokenizer.padding = None
    encode, texts = tokenizer.compile().encode, iter(sentences())
    for size in [1] * _QUERIES + [_BATCH_SIZE] * _BATCHES:
        if rows := [encode(text).ids for text in itertools.islice(texts, size)]:
            lengths = np.array([len(row) for row in rows])
            mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
            ids = np.zeros_like(mask)
            ids[mask == 1] = np.concatenate(rows)
            yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def demo(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="PLAN")] = Path("demo.plan"),
    time_limit: Annotated[float, typer.Option(metavar="SECONDS")] = 120,
    as_json: JsonFlag = False,
) -> None:
    """Download a sentence embedding model, and tune it to a cosine of 0.999."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        import huggingface_hub
        import tokenizers
    except ImportError as error:
        raise InputError(f"The demo needs {error.name}. Install graphfit with its `demo` extra.") from error
    logging.getLogger("graphfit").info("Fetching %s", REPOSITORY)
    try:
        model, words = (
            huggingface_hub.hf_hub_download(REPOSITORY, f) for f in ("onnx/model.onnx", "tokenizer.json")
        )
    except Exception as error:  # Its own classes, the HTTP library's and the system's.
        raise InputError(f"Cannot download {REPOSITORY}: {first_line(error)}. Check the network.") from error
    samples = _feeds(tokenizers.Tokenizer.from_file(words))
    tune_and_save(
        Path(model),
        output,
        as_json,
        samples=samples,
        pool="mean",
        normalize=True,
        min_cosine=0.999,
        time_limit=time_limit,
    )

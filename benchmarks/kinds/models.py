"""Each model with its samples, and with a check that uses its plan as an application would."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import BUILD
from benchmarks.corpus import Entry, Feed, read_feeds, sources
from benchmarks.corpus.downloads import EXPORT_REQUIREMENTS, own_environment, wheel
from graphfit.engines.ort import reference_session

TUNING, FRESH = 48, 16
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CHUNK, CONTEXT = 512, 64  # Of Silero, at 16 kHz.


class Case(NamedTuple):
    model: Path
    tuning: list[Feed]
    fresh: list[Feed]
    in_use: Callable[[Any], tuple[bool, str]]  # From the plan's session to whether it serves, and how well.


def _texts(longest: int) -> list[str]:
    return [text for text in sources.texts() if len(text) <= longest][::7]


def gpt2() -> Case:
    path = BUILD / "kinds" / "gpt2.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        python = own_environment("export-venv", *EXPORT_REQUIREMENTS)
        subprocess.run([python, Path(__file__).with_name("export_gpt2.py"), path], check=True)
    original = reference_session(path)
    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json")).compile()
    names = [port.name for port in original.get_inputs()[3:]]
    empty = [np.zeros((1, 12, 0, 64), np.float32)] * len(names)

    def feed(ids: list[int], cache: list[np.ndarray]) -> Feed:
        past = cache[0].shape[2]
        return {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, past + len(ids)), np.int64),
            "position_ids": np.arange(past, past + len(ids))[None],
        } | dict(zip(names, cache, strict=True))

    def generated(session: Any, ids: list[int]) -> list[int]:
        tokens, cache = [], empty
        for _ in range(12):
            logits, *cache = session.run(None, feed(tokens[-1:] or ids, cache))
            tokens.append(int(logits[0, -1].argmax()))
        return tokens

    def in_use(session: Any) -> tuple[bool, str]:
        same = sum(generated(session, ids[:6]) == generated(original, ids[:6]) for ids in prompts[-4:])
        # Under a budget, a close choice of token may go the other way, and all after it then differ.
        return same >= 3, f"{same} of 4 greedy continuations are the same"

    prompts = [list(tokenizer.encode(text).ids) for text in _texts(90)[: TUNING + FRESH]]
    feeds = [
        feed(ids[-1:], original.run(None, feed(ids[:-1], empty))[1:]) if index % 4 else feed(ids, empty)
        for index, ids in enumerate(prompts)
    ]
    return Case(path, feeds[:TUNING], feeds[TUNING:], in_use)


def piper() -> Case:
    """The model is read where the Hugging Face cache has it, behind a link."""
    path, config = (Path(hf_hub_download("rhasspy/piper-voices", VOICE + end)) for end in ("", ".json"))
    sys.path.append(str(wheel("piper-tts", "1.8.0")))
    from piper.phoneme_ids import phonemes_to_ids
    from piper.phonemize_espeak import EspeakPhonemizer

    phonemize = functools.partial(EspeakPhonemizer().phonemize, "en-us")
    table = json.loads(config.read_text())["phoneme_id_map"]

    def feed(text: str, scales: list[float]) -> Feed:
        ids = phonemes_to_ids([each for sentence in phonemize(text) for each in sentence], table)
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32(scales)}

    def in_use(session: Any) -> tuple[bool, str]:
        sounds = [
            [each.run(None, noisy[0])[0] for _ in range(6)] for each in (session, reference_session(path))
        ]
        varies = len({sound.tobytes() for sound in sounds[0]}) == 6
        length, level = (
            np.mean([*map(f, sounds[0])]) / np.mean([*map(f, sounds[1])]) for f in (np.size, np.std)
        )
        words = f"{'new' if varies else 'repeated'} noise, {length:.2f}x the length, {level:.2f}x the level"
        return varies and 0.9 < length < 1.1 and 0.8 < level < 1.25, words

    texts = _texts(50)
    noisy = [feed(text, [0.667, 1, 0.8]) for text in texts[:TUNING]]
    # With its noise scaled to nothing, the plan as it is shipped can be held against the original.
    return Case(path, noisy, [feed(text, [0, 1, 0]) for text in texts[TUNING : TUNING + FRESH]], in_use)


def silero() -> Case:
    path = wheel("silero-vad", "6.2.3") / "silero_vad/data/silero_vad.onnx"
    original = reference_session(path)

    def stream(session: Any, sound: np.ndarray) -> tuple[list[Feed], np.ndarray]:
        feeds, chances, state = [], [], np.zeros((2, 1, 128), np.float32)
        for start in range(0, len(sound) - CHUNK - CONTEXT, CHUNK):
            chunk = sound[None, start : start + CHUNK + CONTEXT]
            feeds.append({"input": chunk, "state": state, "sr": np.array(16_000)})
            chance, state = session.run(None, feeds[-1])
            chances.append(chance.item())
        return feeds, np.array(chances)

    def in_use(session: Any) -> tuple[bool, str]:
        want, got = (stream(each, np.concatenate(recordings[1::2]))[1] for each in (original, session))
        same = np.mean((want > 0.5) == (got > 0.5))
        return same >= 0.99, f"on its own state, {same:.1%} of {len(want):,} decisions are the same"

    recordings = sources.recordings()
    tuning, fresh = (
        [f for sound in recordings[i::2] for f in stream(original, sound)[0][::6]] for i in (0, 1)
    )
    return Case(path, tuning, fresh, in_use)


def whisper() -> Case:
    entry = Entry("whisper")
    if not entry.folder.exists():
        raise SystemExit("first run: python -m benchmarks.corpus whisper")
    fresh = read_feeds(entry.fresh)[:FRESH]

    def in_use(session: Any) -> tuple[bool, str]:
        want, got = (each.run(None, fresh[0])[0][0] for each in (reference_session(entry.model), session))
        cosine = np.mean((want * got).sum(-1) / np.linalg.norm(want, axis=-1) / np.linalg.norm(got, axis=-1))
        return cosine > 0.99, f"the frames' mean cosine is {cosine:.4f}"

    return Case(entry.model, read_feeds(entry.tuning), fresh, in_use)


CASES = {case.__name__: case for case in (gpt2, whisper, piper, silero)}

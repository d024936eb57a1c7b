import numpy as np

from benchmarks.corpus.samples import padded
from benchmarks.embeddings import kinds_of_traffic, pooled


def query(length):
    return {"input_ids": np.full((1, length), length), "attention_mask": np.ones((1, length), np.int64)}


def test_each_kind_of_traffic_holds_the_same_sentences():
    lengths = np.random.default_rng(0).permutation(64) + 1
    batches = [padded([query(length) for length in half]) for half in lengths.reshape(2, 32)]
    shuffled, ordered, queries = kinds_of_traffic([query(5), *batches]).values()
    assert len(shuffled) == 2
    assert [feed["input_ids"].shape for feed in ordered] == [(32, 32), (32, 64)]
    assert [feed["input_ids"].tolist() for feed in queries] == [[[length] * length] for length in lengths]


def test_pooling_ignores_padding():
    states = np.array([[[3, 0], [0, 4], [9, 9]]], np.float32)
    [embedding] = pooled(lambda feed: [states], {"attention_mask": np.array([[1, 1, 0]])})
    np.testing.assert_allclose(embedding, [[0.6, 0.8]])

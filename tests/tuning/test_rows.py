from functools import partial

import numpy as np
import pytest

from graphfit.errors import InputError
from graphfit.formats import dialect_of
from graphfit.rewrite.testing import parse
from graphfit.tuning.rows import ignoring_masked, proof_of, rebatched, row_policies
from tests.graph.encoders import MASKS, MEAN, encoder, padded
from tests.passes.builders import gather_nd

POOLED = "float[B,4] y"
BATCHES = [padded([9, 3, 5, 2, 7]), padded([4, 8], seed=1)]
DENSE = "g (float[B,4] x) => (float[B,4] y) { y = Softmax<axis=%d>(x) }"


def policies_for(model, feeds, mask=None, threads=2, runs=None):
    call = dialect_of(model).runner(runs or model)
    return row_policies(model, partial(proof_of, model), call, feeds, mask=mask, threads=threads)


def rebatched_for(model, feeds):
    return rebatched(model, proof_of(model, None), feeds)


def test_pooled_batches_are_trimmed_with_and_without_replicas():
    policies, reasons = policies_for(encoder(MEAN, POOLED), BATCHES)
    assert [(each.mask, each.replicas) for each in policies] == [("mask", 1), ("mask", 2)]
    assert reasons == []


def test_token_outputs_are_trimmed_only_with_a_named_mask():
    policies, (reason,) = policies_for(encoder(), BATCHES)
    assert [(each.mask, each.replicas) for each in policies] == [(None, 2)]
    assert "--mask mask" in reason
    (policy,), reasons = policies_for(encoder(positions="cumsum"), BATCHES, "mask", threads=1)
    assert (policy.trimmed_outputs, reasons) == (["y"], [])


def test_single_rows_get_a_policy_only_if_they_are_padded():
    model = encoder(MEAN, POOLED)
    assert policies_for(model, [padded([5])]) == ([], [])
    assert [each.replicas for each in policies_for(model, [padded([5], 16)])[0]] == [1]


def test_a_refusal_names_the_node():
    feeds = [{"x": np.eye(4, dtype=np.float32)}]
    policies, (reason,) = policies_for(parse(DENSE % 0), feeds)
    assert policies == [] and "Softmax" in reason and "mixes rows" in reason


def test_probes_overrule_the_proof_when_activations_rival_the_mask():
    masking = "k1 = Constant<value_float=8000.0>()  s1 = Mul(scores, k1)  s2 = Mul(s1, k1)  "
    model = encoder(MEAN, POOLED, mask=masking + MASKS["additive"].replace("scores", "s2"))
    assert proof_of(model, None).padding
    policies, (reason,) = policies_for(model, BATCHES, threads=1)
    assert policies == [] and "when the padding changed" in reason


def test_probes_notice_an_engine_that_mixes_rows():
    feeds = [{"x": np.eye(4, dtype=np.float32)}]
    policies, (reason,) = policies_for(parse(DENSE % 1), feeds, runs=parse(DENSE % 0))
    assert policies == [] and "when the other rows changed" in reason


def test_a_mask_picked_by_row_number_is_proven():
    masking = """batch = Gather(shape, zero)  r = Range(zero, batch, one)  c = Range(zero, length, one)
        r2 = Unsqueeze(r, a1)  starts = Mul(r2, length)  index = Add(c, starts)
        every = Constant<value_ints=[-1]>()  line = Reshape(weights, every)  picked = Gather(line, index)"""
    model = encoder(mask=masking + " " + MASKS["additive"].replace("weights", "picked"))
    assert proof_of(model, None).padding.mask == "mask"

    assert proof_of(parse(gather_nd("rows, columns")), None).independent


def test_ignoring_masked_needs_no_proof_and_spares_an_axis_that_only_matches():
    model = encoder("y = ReduceMean<keepdims=0>(h, a1)", "float[B,4] y, float[B,L,4] h")
    feed = padded([4, 2])
    outputs = dialect_of(model).runner(model)(feed)
    pooled, tokens = ignoring_masked(model, "mask")(feed, outputs)
    assert pooled is outputs[0] and outputs[1].all()
    np.testing.assert_array_equal(tokens, outputs[1] * feed["mask"][..., None])


def test_a_wrong_mask_name_lists_the_right_ones():
    with pytest.raises(InputError, match="'ids', 'mask'"):
        ignoring_masked(encoder(), "attention")


def test_single_rows_are_rebatched_under_the_mask():
    model, feeds = encoder(MEAN, POOLED), [padded([2 + seed % 9], seed=seed) for seed in range(30)]
    batches, run = rebatched_for(model, feeds), dialect_of(model).runner(model)
    assert [len(batch["ids"]) for batch in batches] == [2, 7, 16]
    together = np.concatenate([run(batch)[0] for batch in batches])
    np.testing.assert_allclose(together, np.concatenate([run(feed)[0] for feed in feeds[:25]]), 1e-4, 1e-4)


def test_batches_are_rebatched_into_unpadded_single_rows():
    singles = [feed for feed in rebatched_for(encoder(), BATCHES) if len(feed["ids"]) == 1]
    assert [feed["mask"].tolist() for feed in singles] == [[[1] * n] for n in (9, 4, 3, 8)]


def test_only_rows_of_one_shape_are_stacked_without_a_mask():
    feeds = [{"x": np.ones((1, width), np.float32)} for width in (3, 3, 4, 3, 4)]
    model = parse("g (float[B,W] x) => (float[B,W] y) { y = Softmax(x) }")
    assert [feed["x"].shape for feed in rebatched_for(model, feeds)] == [(2, 3), (2, 4)]
    assert rebatched_for(parse(DENSE % 0), feeds) == []

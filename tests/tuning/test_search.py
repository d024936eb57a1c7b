"""Single steps of the search, with the candidates chosen by the test instead of by a timing."""

import contextlib
import dataclasses

import numpy as np
import pytest

import graphfit
from graphfit.formats import dialect_of
from graphfit.measure.cache import Cache
from graphfit.measure.clock import Clock
from graphfit.measure.error import sample_errors
from graphfit.measure.worker import Worker
from graphfit.placement.alternatives import Alternative, Cost, Costs, PieceOption, Placement, SiteOption
from graphfit.precision.recipes import STATIC
from graphfit.tuning import finishing, study
from graphfit.tuning.candidate import Trial
from graphfit.tuning.journal import Entry
from graphfit.tuning.mixing import Mixer
from graphfit.tuning.referral import close_calls
from graphfit.tuning.request import Options, Request
from graphfit.tuning.routing import Router
from graphfit.tuning.search import Search
from graphfit.tuning.shaping import least_padding
from tests.graph.encoders import MEAN, encoder, padded
from tests.models import model_of, perceptron, samples, weights


@pytest.fixture
def search_of(tmp_path, monkeypatch):
    monkeypatch.setattr("graphfit.tuning.search.TIMING_SECONDS", 0.0)
    with contextlib.closing(Worker()) as worker:

        def make(model, **options):
            search = Search(Request(model, Options(cache=False, **options)), worker, tmp_path, Clock(600))
            search._baselines()
            return search

        yield make


def all_in_int8(search):
    ground = search.baselines[0].candidate
    builder = ground.builder
    builder.recipes = study.int8_recipes(
        search.request, search.referee, builder.layout, Cache(None), Clock(600)
    )
    sites = tuple((site, STATIC) for site, recipes in enumerate(builder.recipes) if recipes)
    return dataclasses.replace(ground, placement=Placement(ground.placement.pieces, sites))


def test_running_close_calls_again_removes_most_of_a_classifiers_error(search_of):
    model = model_of(
        "g (float[1,64] x) => (float[1,2] y) { logits = MatMul(x, w)  y = Softmax(logits) }",
        w=20 * weights(64, 2),
    )
    search = search_of(model, samples=samples(512, 1, 64), max_error=0.002, targets="ort:cpu")
    referee, candidate = search.referee, all_in_int8(search)
    [plain] = referee.race([candidate])
    assert not referee.verify(plain)
    close = close_calls(referee, candidate, [])
    rule = close.rules()[-1]
    assert rule in close._promising(plain)
    referring = referee.enter(dataclasses.replace(candidate, referring=rule))
    assert referee.verify(referring)
    assert referring.verdict.error < plain.verdict.error / 10


def test_int8_layers_move_to_another_engine_only_where_they_were_studied(search_of):
    search = search_of(
        perceptron(), samples=samples(64, 4, 64), max_error=0.2, targets="ort:cpu,openvino:cpu"
    )
    candidate, other = all_in_int8(search), Alternative("openvino:cpu", "float32")
    studied = [SiteOption(site, recipe, 0, other, Cost(0)) for site, recipe in candidate.placement.recipes]
    assert not list(finishing._on_other_targets(candidate, Costs([], studied[1:], [])))
    [moved] = finishing._on_other_targets(candidate, Costs([], studied, []))
    assert set(moved.placement.pieces) == {other}
    assert moved.placement.recipes == candidate.placement.recipes
    assert search.referee.verify(search.referee.enter(moved))


def test_each_form_that_matches_goes_on_top_of_the_candidate_that_stands(search_of):
    model = model_of(
        "g (float[1,128,130] x) => (float[1,128,128] y) { c = Conv(x, w)  y = PRelu(c, a) }",
        w=weights(128, 128, 3),
        a=weights(128, 1),
    )
    search = search_of(model, targets="ort:cpu")
    standing = [search.baselines[0].candidate]
    for _, candidate in finishing._in_each_form(lambda: standing[-1], search.grounds.forms(after_int8=True)):
        standing.append(candidate)
    assert standing[-1].settings.forms == ("plain-slopes", "winograd")
    assert search.referee.verify_exact(search.referee.enter(standing[-1]))


def test_savings_that_add_up_to_the_whole_time_do_not_derail_the_mixer(search_of):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.2, targets="ort:cpu")
    candidate = all_in_int8(search)
    layout, alternative = candidate.builder.layout, candidate.placement.pieces[0]
    pieces = [PieceOption(piece, alternative, Cost(1e-6)) for piece in range(len(layout.pieces))]
    sites = [SiteOption(0, STATIC, layout.piece_of(0), alternative, Cost(-1e-6 * len(pieces), 1e-6))]
    mixer = Mixer(search.referee, candidate, Costs(pieces, sites, []))
    mixer.run(Clock(600))
    assert any(each.placement.recipes == ((0, STATIC),) for each in search.referee.trials)
    assert all(seconds > 0 for _, seconds in mixer.estimated_curve())


def test_errors_that_all_samples_share_give_no_referral(search_of):
    search = search_of(perceptron(), samples=samples(64, 16, 64), max_error=0.001, targets="ort:cpu")
    candidate = all_in_int8(search)
    assert not search.referee.verify(search.referee.race([candidate])[0])
    assert close_calls(search.referee, candidate, []) is None


def test_a_lossy_route_keeps_the_samples_sizes_until_others_were_checked(search_of):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.2, targets="ort:cpu")
    [trial] = search.referee.race([all_in_int8(search)])
    assert search.referee.verify(trial)
    search.referee.incumbent, router = trial, Router(search)
    assert [route.guard.shapes for route in router.routes()[1]] == [{"x": [4, 64]}, {}]
    router.improve()
    assert router.routes()[1] == [trial.candidate.route()]
    assert not router.is_exact


def test_float32_counts_as_exact_only_once_it_is_measured_so(search_of):
    search = search_of(perceptron(), samples=samples(32, 4, 64), max_error=0.5, targets="ort:cpu")
    wrong = search.request.model.clone()
    bias = wrong.graph.initializers["b2"]
    bias.const_value = type(bias.const_value)(bias.const_value.numpy() + 0.01)
    trial = search.referee.enter(search.grounds.wholes("wrong", wrong)[0])
    assert search.referee.verify(trial)
    assert not search.referee.verify_exact(trial)
    assert search.referee.verify_exact(search.baselines[0])


def test_a_sample_with_a_nan_does_not_turn_int8_off(search_of):
    feeds = samples(32, 4, 64)
    for feed in feeds[::2]:
        feed["x"][0, 0] = np.nan
    search = search_of(perceptron(), samples=feeds, max_error=0.1, targets="ort:cpu")
    assert len(all_in_int8(search).placement.recipes) == 3


def test_samples_that_leave_a_layer_no_rows_do_not_turn_int8_off(search_of):
    model = model_of(
        """g (float[2,4,20] x) => (float[N,6,20] y) <float zero = {0}> {
            means = ReduceMean<axes = [1, 2], keepdims = 0>(x)  kept = Greater(means, zero)
            rows = Compress<axis = 0>(x, kept)  y = Conv<group = 2, pads = [1, 1]>(rows, w)
        }""",
        w=weights(6, 2, 3),
    )
    search = search_of(model, samples=samples(32, 2, 4, 20), max_error=0.05, targets="ort:cpu")
    assert len(all_in_int8(search).placement.recipes) == 1


def test_flips_in_other_candidates_leave_only_the_last_layer_to_int8(search_of):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.1, targets="ort:cpu")
    referee, whole = search.referee, all_in_int8(search)
    layout, alternative = whole.builder.layout, whole.placement.pieces[0]
    assert layout.heads == {2}
    referee.journal["flips"] = Entry(errors={s: [np.array([1.0 if s < 6 else 0.06])] for s in range(64)})
    pieces = [PieceOption(piece, alternative, Cost(1e-6)) for piece in range(len(layout.pieces))]
    sites = [SiteOption(s, STATIC, layout.piece_of(s), alternative, Cost(-1e-7, 1e-5)) for s in range(3)]
    Mixer(referee, whole, Costs(pieces, sites, [])).run(Clock(600))
    lossy = [trial for trial in referee.trials.values() if trial.candidate.placement.recipes]
    assert len(lossy) > 1
    assert [each.candidate.placement.recipes for each in lossy if referee.verify(each)] == [((2, STATIC),)]


@pytest.mark.parametrize(("sharpness", "is_spared"), [(1, True), (1000, False)])
def test_flips_count_against_a_last_layer_whose_softmax_is_sharp(search_of, sharpness, is_spared):
    model = model_of(
        "g (float[1,64] x) => (float[1,2] y) { logits = MatMul(x, w)  y = Softmax(logits) }",
        w=sharpness * weights(64, 2),
    )
    search = search_of(model, samples=samples(64, 1, 64), max_error=0.05, targets="ort:cpu")
    referee, candidate = search.referee, all_in_int8(search)
    referee.entry(candidate).errors = {s: [np.array([0.01])] for s in range(64)}
    referee.journal["flips"] = Entry(errors={s: [np.array([1.0 if s < 3 else 0.02])] for s in range(64)})
    assert (referee.evidence().load_of_spikes(candidate) <= 1) == is_spared


def test_a_layer_that_a_decision_follows_is_no_head(search_of):
    model = model_of(
        """g (float[1,64] x) => (float[1,2] y, int64[1,1] best) {
            h = Relu(x)  logits = MatMul(h, w)  y = Softmax(logits)
            scores = MatMul(x, v)  best = ArgMax<axis = 1>(scores)
        }""",
        w=weights(64, 2),
        v=weights(64, 3),
    )
    layout = search_of(model, targets="ort:cpu").baselines[0].candidate.builder.layout
    assert len(layout.sites) == 2
    assert [len(layout.sites[site].lead.bias) for site in layout.heads] == [2]


def test_a_plan_that_passed_by_luck_is_withdrawn(search_of):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.1, targets="ort:cpu")
    referee = search.referee
    exact, lucky = referee.best, referee.enter(all_in_int8(search))
    assert referee.verify(lucky)
    referee.incumbent = lucky
    referee.journal["sibling"] = Entry(errors={s: [np.array([1.0 if s < 3 else 0.03])] for s in range(64)})
    referee.attempt(exact.candidate)
    assert referee.best is exact
    assert not lucky.is_verified


def test_padded_queries_and_trimmed_batches_give_the_originals_outputs(search_of):
    model = encoder(MEAN, "float[B,4] y")
    queries = [padded([length], seed=length) for length in range(3, 40)]
    batches = [padded([30, 3, 12, 7] * 8, seed=seed) for seed in range(8)]
    search = search_of(model, samples=queries + batches, targets="openvino:cpu")
    ground, shaping = search.baselines[0].candidate, search.shaping
    rows, _ = shaping.row_policies(search.lab.run_original, 2)
    assert rows.mask == shaping.lengths.mask == "mask"
    assert max(shaping.lengths.sizes) <= 39
    for candidate in (ground.with_settings(lengths=shaping.lengths), ground.with_settings(rows=rows)):
        assert search.referee.verify(search.referee.enter(candidate))


def test_queries_are_padded_to_the_sizes_that_waste_least():
    lengths = [7] * 30 + [15] * 30 + [18, 22, 26] + [30] * 30 + [45] * 20 + [59] * 10 + [400]
    assert least_padding(lengths) == [8, 16, 32, 48, 60]
    assert least_padding([5, 6]) == [6]


def test_mixed_traffic_runs_right_at_sizes_that_no_sample_has(monkeypatch):
    monkeypatch.setattr("graphfit.tuning.search.TIMING_SECONDS", 0.0)
    model = encoder(MEAN, "float[B,4] y")
    feeds = [padded([3 + seed], seed=seed) for seed in range(8)]
    feeds += [padded([30, 3, 12, 7] * 8, seed=seed) for seed in range(8)]
    session, original = graphfit.load(graphfit.tune(model, samples=feeds)), dialect_of(model).runner(model)
    for feed in (padded([1]), padded([90]), padded([5, 2]), padded([50, 4, 9] * 30)):
        assert max(sample_errors(original(feed), session.run(None, feed))) < 1e-4


def test_hard_samples_that_all_lie_among_those_that_calibrate_still_count(search_of):
    model = model_of("g (float[8,64] x) => (float[8,64] y) { y = MatMul(x, w) }", w=weights(64, 64))
    options = {"samples": samples(64, 8, 64), "max_error": 0.05, "targets": "ort:cpu"}
    for index in Request(model, Options(**options)).parts.calibration[:4]:
        options["samples"][index]["x"] *= 0.02  # Faint, so that a static grid is coarse for it.
    search = search_of(model, **options)
    trial = search.referee.enter(all_in_int8(search))
    assert not search.referee.verify(trial)
    assert max(trial.verdict.load, trial.confirmed.load) < 1


def test_the_mixer_tries_no_candidate_twice_under_another_size_of_groups(search_of):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=1e-3, targets="ort:cpu")
    candidate = all_in_int8(search)
    layout = candidate.builder.layout
    alternatives = [Alternative("ort:cpu", "float32", group) for group in (0, 32, 128)]
    pieces = [PieceOption(p, each, Cost(1e-8)) for p in range(len(layout.pieces)) for each in alternatives]
    sites = [SiteOption(0, STATIC, layout.piece_of(0), each, Cost(-5e-9, 1e-8)) for each in alternatives]
    Mixer(search.referee, candidate, Costs(pieces, sites, [])).run(Clock(600))
    tried = [trial for each, trial in search.referee.trials.items() if each.placement.recipes]
    assert [trial.load > 1 for trial in tried] == [True]


@pytest.mark.parametrize(("squared_error", "is_checked"), [(1e-6, True), (1.0, False)])
def test_a_whole_that_was_timed_for_its_costs_is_checked_if_it_may_keep_the_budget(
    search_of, squared_error, is_checked
):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.2, targets="ort:cpu")
    candidate = all_in_int8(search)
    timed = search.referee.enter(candidate)
    timed.seconds = search.referee.best.rank() / 2
    layout, alternative = candidate.builder.layout, candidate.placement.pieces[0]
    pieces = [PieceOption(piece, alternative, Cost(1)) for piece in range(len(layout.pieces))]
    sites = [
        SiteOption(site, recipe, layout.piece_of(site), alternative, Cost(1, squared_error))
        for site, recipe in candidate.placement.recipes
    ]
    Mixer(search.referee, candidate, Costs(pieces, sites, [])).run(Clock(600))
    assert (search.referee.best is timed) == is_checked


@pytest.mark.parametrize(("flattery", "samples_counted"), [(0.8, 48), (1.5, 48), (3, 16)])
def test_samples_that_flatter_fitted_weights_never_lower_the_error(search_of, flattery, samples_counted):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.1, targets="ort:cpu")
    referee, ground = search.referee, search.baselines[0].candidate
    placement = ground.builder.layout.everywhere(Alternative("openvino:cpu", "bfloat16"))
    fitted = dataclasses.replace(ground, placement=placement).with_settings(rounded=True)
    calibration, unseen, _ = referee.parts
    referee.entry(fitted).errors = {
        sample: [np.array([0.01 / flattery if sample in calibration else 0.01])] for sample in range(64)
    }
    verdict = referee._pooled(fitted, unseen)
    assert verdict.samples == samples_counted
    assert verdict.error > 0.00999


def passes_beside_a_sibling(referee, candidate, noise=1.0, **sibling):
    """The sibling has this much of the candidate's noise, and missed by far on three samples."""
    lucky, hard = referee.enter(candidate), referee.parts.calibration[:3]
    referee.measure_error(lucky)
    usual = noise * lucky.verdict.error
    errors = {sample: [np.array([0.6 if sample in hard else usual])] for sample in range(64)}
    referee.journal["sibling"] = Entry(errors=errors, **sibling)
    return referee.verify(lucky)


@pytest.mark.parametrize(("noise", "passes"), [(1.2, False), (0.8, False), (2, True)])
def test_a_candidate_fails_with_siblings_of_like_noise_that_missed_on_hard_samples(search_of, noise, passes):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.1, targets="ort:cpu")
    candidate = all_in_int8(search)
    sibling = {"lossy_pieces": candidate.lossy_pieces, "can_clip": True}
    assert passes_beside_a_sibling(search.referee, candidate, noise, **sibling) == passes


def test_a_sibling_that_rounds_a_piece_which_the_candidate_keeps_exact_is_no_evidence(search_of):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.1, targets="ort:cpu")
    whole = all_in_int8(search)
    partly = dataclasses.replace(
        whole, placement=Placement(whole.placement.pieces, whole.placement.recipes[1:])
    )
    assert partly.lossy_pieces < whole.lossy_pieces
    assert passes_beside_a_sibling(search.referee, partly, 1.2, lossy_pieces=whole.lossy_pieces)


@pytest.mark.parametrize("can_clip", [False, True])
def test_a_sibling_that_can_clip_is_no_evidence_against_a_candidate_without_ranges(search_of, can_clip):
    search = search_of(perceptron(), samples=samples(64, 4, 64), max_error=0.1, targets="ort:cpu")
    static = all_in_int8(search)
    group = max(static.targets[0].dynamic_groups)
    pieces = static.builder.layout.everywhere(Alternative("ort:cpu", "float32", group)).pieces
    recipes = tuple((site, group) for site, _ in static.placement.recipes)
    dynamic = dataclasses.replace(static, placement=Placement(pieces, recipes))
    assert passes_beside_a_sibling(search.referee, dynamic, 1.2, can_clip=can_clip) == can_clip


def test_queries_are_padded_again_for_a_quick_mix_in_one_stage(search_of):
    queries = [padded([length], seed=length) for length in range(3, 40)]
    search = search_of(encoder(MEAN, "float[B,4] y"), samples=queries, max_error=0.2, targets="openvino:cpu")
    mix = all_in_int8(search)
    [with_lengths] = search.grounds.padded_mix(Trial(mix, seconds=1e-6))
    assert with_lengths.route().stages[0].lengths == search.shaping.lengths
    assert not search.grounds.padded_mix(Trial(with_lengths, seconds=1e-6))
    assert not search.grounds.padded_mix(Trial(mix, seconds=1))

from graphfit.measure.spikes import spike_load


def errors(noise, **spikes):
    return dict.fromkeys(range(128), noise) | {int(name[1:]): size for name, size in spikes.items()}


FLIPPING = errors(0.0025, s3=0.21, s40=0.16, s77=0.15, s90=0.19)


def test_clean_samples_do_not_clear_a_candidate_whose_noisier_sibling_flips():
    assert spike_load(errors(0.0007), [FLIPPING], 0.02) > 1
    assert spike_load(errors(0.00001), [FLIPPING], 0.02) < 1


def test_spikes_that_the_budget_can_take_do_not_count():
    assert spike_load(errors(0.0007), [FLIPPING], 0.05) == 0


def test_spikes_on_calls_that_run_again_exactly_do_not_count():
    assert (
        spike_load(errors(0.0007), [FLIPPING], 0.02, is_spared=lambda sample: sample in (3, 40, 77, 90)) == 0
    )


def test_a_sibling_that_is_merely_noisy_or_broken_says_nothing():
    siblings = [errors(0.06, s1=0.16), errors(0.5, s1=30), errors(0.001, s1=float("inf"))]
    assert spike_load(errors(0.007), siblings, 0.02) == 0


def test_a_sample_that_magnifies_all_noise_is_no_flip():
    siblings = [errors(noise, s5=60 * noise) for noise in (0.0007, 0.001, 0.003, 0.006)]
    assert spike_load(siblings[0], siblings, 0.02) == 0


def test_a_sibling_that_flips_often_counts():
    often = errors(0.003, **{f"s{sample}": 0.2 for sample in range(40)})
    assert spike_load(errors(0.0002), [errors(0.0002), often], 0.02) > 1


def test_clean_siblings_dilute_a_spike_but_copies_of_one_do_not():
    once, clean = errors(0.008, s9=0.2), [errors(noise) for noise in (0.01, 0.02, 0.03)]
    assert spike_load(errors(0.005), [once, *clean], 0.02) < 1
    assert spike_load(errors(0.005), [once, *[clean[0]] * 9], 0.02) > 1

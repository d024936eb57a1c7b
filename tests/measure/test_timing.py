from graphfit.measure.timing import Timing


def test_a_gain_counts_only_beyond_the_noise():
    drifting = Timing((1, 2, 3, 4, 5))
    assert Timing(tuple(0.9 * each for each in drifting.rounds)).beats(drifting)
    assert not Timing((0.9, 1.8, 2.7, 3.6, 6)).beats(drifting)
    assert not drifting.beats(drifting)
    assert (drifting.seconds, drifting.interval) == (3, (1, 5))


def test_a_race_is_open_only_while_the_noise_could_hide_a_gain():
    steady = Timing((1, 1, 1, 1, 1))
    assert Timing((0.9, 0.95, 1, 1, 1.05)).may_beat(steady)
    assert not Timing((0.99, 1, 1, 1, 1.2)).may_beat(steady)
    assert not Timing((0.8, 0.8, 0.9, 0.9, 0.95)).may_beat(steady)

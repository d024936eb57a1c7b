import itertools

import numpy as np
import pytest

from benchmarks.corpus.split import split_sources


@pytest.mark.parametrize("source_count", [3, 14, 191, 192, 5000])
def test_parts_share_no_source_and_keep_each_source_together(source_count):
    tuning, fresh = split_sources(source_count, np.random.default_rng(0)).values()
    assert (len(tuning), len(fresh)) == (128, 64)
    runs = [source for source, _ in itertools.groupby(tuning + fresh)]
    assert not set(tuning) & set(fresh)
    assert len(runs) == len(set(runs)) == min(source_count, 192)

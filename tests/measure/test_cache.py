from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphfit.measure.cache import Cache


def test_entries_are_filed_by_their_context(tmp_path):
    Cache(tmp_path, "model").within(2).put("ranges", {"a": np.arange(3)})
    assert Cache(tmp_path, "model", 2).get("ranges", dict[str, np.ndarray])["a"].tolist() == [0, 1, 2]
    assert Cache(tmp_path, "model", 3).get("ranges", dict[str, np.ndarray]) is None
    assert Cache(tmp_path, "model", 2).get("ranges", int) is None


def test_damage_anywhere_is_a_miss_or_harmless(tmp_path):
    (cache := Cache(tmp_path)).put("times", [1.5, 2.5])
    (path,) = tmp_path.rglob("*.zip")
    whole = path.read_bytes()
    for index in range(len(whole)):
        for damaged in (whole[:index], whole[:index] + bytes([whole[index] ^ 0x49]) + whole[index + 1 :]):
            path.write_bytes(damaged)
            assert cache.get("times", list[float]) in (None, [1.5, 2.5])


def test_the_size_limit_holds_and_a_huge_entry_evicts_nothing(tmp_path):
    cache = Cache(tmp_path, max_bytes=3500)
    for name in "abcde":
        cache.put(name, bytes(1000))
    kept = set(tmp_path.rglob("*.zip"))
    cache.put("huge", bytes(5000))
    assert len(kept) == 3 and set(tmp_path.rglob("*.zip")) == kept


def test_only_its_own_entries_are_evicted(tmp_path):
    (users := tmp_path / "measurements" / "2024.zip").parent.mkdir()
    users.write_bytes(bytes(5000))
    Cache(tmp_path, max_bytes=3500).put("a", 1)
    assert users.exists()


def test_runs_share_it_and_see_only_whole_entries(tmp_path):
    def run(number):
        cache, seen = Cache(tmp_path, max_bytes=3500), set()
        for name in "abcde" * 10:
            cache.put(name, bytes([number]) * 1000)
            seen.add(cache.get(name, bytes))
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(run, range(4)))
    assert seen - {None} == {bytes([number]) * 1000 for number in range(4)}
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 3500


def test_without_a_usable_folder_nothing_is_kept(tmp_path):
    (tmp_path / "file").touch()
    for cache in (Cache(None), Cache(tmp_path / "file")):
        cache.put("a", 1)
        assert cache.get("a", int) is None

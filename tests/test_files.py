import os
import resource
import subprocess
import sys

import pytest

from graphfit import InputError
from graphfit.errors import DiskFull
from graphfit.files import Scratch, replacing, require_writable


@pytest.mark.parametrize(("failure", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, InputError)])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure, seen):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(seen), replacing(path) as scratch:
        scratch.write_text("half")
        raise failure
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


_KILLED_WRITER = """
import os, pathlib, sys
from graphfit import files

steps = iter(range(int(sys.argv[2])))
files._swap = files._swap if sys.argv[3] == "swap" else lambda *_: False
sys.addaudithook(lambda event, _: event.startswith("os.") and next(steps, None) is None and os._exit(9))
with files.replacing(pathlib.Path(sys.argv[1])) as new:
    new.mkdir()
    for name in "ab":
        (new / name).write_text("new")
"""


@pytest.mark.parametrize("how", ["swap", "two steps"])
def test_a_kill_at_any_step_leaves_one_whole_folder_and_the_next_write_tidies_up(tmp_path, how):
    (folder := tmp_path / "folder").mkdir()
    seen = set()
    for steps in range(99):
        for name in "ab":
            (folder / name).write_text("old")
        code = subprocess.run([sys.executable, "-c", _KILLED_WRITER, folder, str(steps), how]).returncode
        assert folder.exists() or how != "swap" or sys.platform != "linux"
        Scratch(tmp_path).close()
        assert list(tmp_path.iterdir()) == [folder]
        seen.add((code, "".join((folder / name).read_text() for name in "ab")))
        if code == 0:
            break
    assert seen == {(9, "oldold"), (9, "newnew"), (0, "newnew")}


_KILLED_PAIR = """
import os, pathlib, sys
from graphfit import files

steps, folder = iter(range(int(sys.argv[2]))), pathlib.Path(sys.argv[1])
sys.addaudithook(lambda event, _: event == "os.rename" and next(steps, None) is None and os._exit(9))
with files.replacing_pair(folder / "model", folder / "weights") as pair:
    for path in pair:
        path.write_text("new")
"""


def test_a_kill_never_pairs_an_old_file_with_a_new_one(tmp_path):
    model, weights = pair = [tmp_path / "model", tmp_path / "weights"]
    seen = []
    for steps in range(5):
        for path in pair:
            path.write_text("old")
        subprocess.run([sys.executable, "-c", _KILLED_PAIR, tmp_path, str(steps)])
        assert not model.exists() or model.read_text() == weights.read_text()
        require_writable(model)
        assert sorted(tmp_path.iterdir()) == pair
        seen.append(model.read_text() + weights.read_text())
    assert seen == ["oldold"] * 4 + ["newnew"]


def test_a_forked_child_leaves_its_parents_scratch_folder(tmp_path):
    script = """if True:
        import os, pathlib, sys
        from graphfit.files import Scratch
        scratch = Scratch(pathlib.Path(sys.argv[1]))
        if os.fork():
            os.wait()
            assert scratch.path.exists()
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert not list(tmp_path.iterdir())


def test_a_scratch_folder_in_use_is_not_swept(tmp_path):
    with Scratch(tmp_path) as first, Scratch(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())


def test_no_room_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(DiskFull, match="Free some space"), replacing(path) as scratch:
            scratch.write_bytes(bytes(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_link_is_followed_and_folders_are_made(tmp_path):
    (link := tmp_path / "link").symlink_to(real := tmp_path / "a" / "b" / "file")
    with replacing(link) as scratch:
        scratch.write_text("new")
    assert link.is_symlink() and real.read_text() == "new"


@pytest.mark.parametrize(
    "name",
    ["file/below", "x" * 300 + "/file", "pipe", "/", "loop"],
    ids=["file", "long", "pipe", "mount", "loop"],
)
def test_impossible_paths_are_refused(tmp_path, name):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="Choose another path"):
        require_writable(tmp_path / name)

import os

import pytest

from graphfit import InputError
from graphfit.files import replacing, require_writable


@pytest.mark.parametrize(("failure", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, InputError)])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure, seen):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(seen), replacing(path) as scratch:
        scratch.write_text("half")
        raise failure
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_link_is_followed_and_folders_are_made(tmp_path):
    (link := tmp_path / "link").symlink_to(real := tmp_path / "a" / "b" / "file")
    with replacing(link) as scratch:
        scratch.write_text("new")
    assert link.is_symlink() and real.read_text() == "new"


@pytest.mark.parametrize("name", ["file/below", "x" * 300 + "/file", "pipe"], ids=["file", "long", "pipe"])
def test_impossible_paths_are_refused(tmp_path, name):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="Choose another path"):
        require_writable(tmp_path / name)

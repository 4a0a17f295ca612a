"""A kill before each change to a file in turn. benchmarks/kills.py kills whole jobs, at random moments."""

import errno
import itertools

import filelock
import pytest

from rlserve.training.checkpoints import run_folder
from rlserve_exporters import atomic
from tests.support.faults import as_kills_would_leave, contents, killed_at, leftovers

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def write_folder(path, text):
    with atomic.staging(path) as staging:
        (staging / "partial/inner").mkdir(parents=True)
        for name in ("a", "inner/b"):
            (staging / "partial" / name).write_text(text)
        atomic.commit(staging / "partial", path)


def checkpoint_of(text):
    def write(prefix):
        for suffix in ("data-00000-of-00001", "index"):
            prefix.with_name(f"{prefix.name}.{suffix}").write_text(text)

    return write


def texts(folder):
    prefixes = run_folder.checkpoints(folder).values()
    return [" ".join(file.read_text() for file in run_folder.files_of(prefix)) for prefix in prefixes]


def test_a_file_is_the_old_or_the_new_and_the_next_write_sweeps_up(tmp_path):
    path, seen = tmp_path / "p", set()
    for number in itertools.count():
        path.write_bytes(b"old")
        if not killed_at(number, lambda: atomic.write_bytes(path, b"new")):
            break
        seen.add((path.read_bytes(), bool(leftovers(tmp_path))))
        atomic.write_bytes(path, b"next")
        assert contents(tmp_path) == {"p": b"next"}
        assert not leftovers(tmp_path)
    assert seen == {(b"old", False), (b"old", True), (b"new", True)}


@pytest.mark.parametrize("exchange", [True, False])
def test_a_folder_is_the_old_or_the_new_or_is_put_back(tmp_path, monkeypatch, exchange):
    name, seen, absent = "é [1]", set(), 0
    for each in ("a", "b"):
        (tmp_path / each).mkdir()
    if not exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    elif not atomic._exchange(tmp_path / "a", tmp_path / "b"):
        pytest.skip("This system cannot swap two folders in one step.")
    write_folder(tmp_path / "a" / name, "old")
    for folder in as_kills_would_leave(tmp_path / "a", lambda: write_folder(tmp_path / "a" / name, "new")):
        found = contents(folder / name)
        absent += not found
        atomic.sweep(folder)
        assert found in ({}, contents(folder / name))
        assert list(folder.iterdir()) == [folder / name]
        seen.add(b" ".join(contents(folder).values()))
    assert (seen, absent) == ({b"old old", b"new new"}, 0 if exchange else 1)


@pytest.mark.parametrize("step", [100, 200, 300])
def test_the_last_best_checkpoint_is_the_best_even_if_a_killed_run_got_further(tmp_path, step):
    run, seen = tmp_path / "run", set()
    run_folder.add_best(run, 200, checkpoint_of("good"))
    for folder in as_kills_would_leave(run, lambda: run_folder.add_best(run, step, checkpoint_of("better"))):
        seen.add(found := tuple(texts(folder / "best")))
        with run_folder.claimed(folder):
            assert len(list((folder / "best").iterdir())) == 2 * len(found) + 1
    assert seen == {("good good",), ("good good", "better better"), ("better better",)}


def test_a_run_that_is_being_replaced_keeps_its_last_checkpoint_longest(tmp_path):
    run = tmp_path / "run"
    run_folder.add_best(run, 1, checkpoint_of("best"))
    for step in (1, 2):
        run_folder.add_checkpoint(run, step, checkpoint_of(str(step)), keep=2)
    left = as_kills_would_leave(run, lambda: run_folder.remove_checkpoints(run))
    without = sorted(list(contents(folder)) for folder in left if texts(folder)[-1:] != ["2 2"])
    assert without == [[], ["ckpt-2.data-00000-of-00001"]]


def test_a_sweep_follows_no_link(tmp_path):
    write_folder(tmp_path / "mine", "mine")
    (tmp_path / f"{atomic.STAGING_PREFIX}0").mkdir()
    (tmp_path / f"{atomic.STAGING_PREFIX}0.lock").touch()
    (tmp_path / f"{atomic.STAGING_PREFIX}0/set-aside").symlink_to(tmp_path / "mine")
    atomic.sweep(tmp_path)
    assert contents(tmp_path / "mine") == {"a": b"mine", "inner/b": b"mine"}


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_live_writers_files_are_not_swept(tmp_path, monkeypatch, has_locks):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(filelock, "lock_descriptor", refuse)
    with atomic.staging(tmp_path / "slow") as staging:
        (staging / "partial").write_bytes(b"slow")
        with run_folder.claimed(tmp_path):
            atomic.write_bytes(tmp_path / "quick", b"quick")
        atomic.commit(staging / "partial", tmp_path / "slow")
    assert contents(tmp_path) == {".lock": b"", "slow": b"slow", "quick": b"quick"}

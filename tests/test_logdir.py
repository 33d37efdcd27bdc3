import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jflaxit.errors import LogdirError
from jflaxit.logdir import RunFolder


def snapshot(root):
    return {
        path.relative_to(root).as_posix(): path.is_file() and path.read_bytes()
        for path in root.rglob("*")
        if ".jflaxit" not in path.parts
    }


def test_asking_about_a_folder_creates_nothing(tmp_path):
    folder = RunFolder(tmp_path / "log")
    assert not folder.holds_run and not list(folder.claimed())
    folder.rewind(folder.position())
    folder.clear()
    assert not list(tmp_path.iterdir())


def test_clear_removes_what_any_run_wrote_and_nothing_else(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    RunFolder(tmp_path).write(b"x", "Train.csv")
    RunFolder(tmp_path, owner="other").write(b"x", "plots", "a", "1.png")
    RunFolder(tmp_path).write(b"x", "empty", "1.png")
    (RunFolder(tmp_path).claim("checkpoint") / "7").mkdir(parents=True)
    (tmp_path / "plots" / "mine.png").write_text("mine")
    folder = RunFolder(tmp_path)
    assert folder.holds_run
    folder.clear()
    assert not folder.holds_run
    assert snapshot(tmp_path) == {
        "empty": False,
        "notes.txt": b"mine",
        "plots": False,
        "plots/mine.png": b"mine",
    }


@pytest.mark.parametrize("parts", [("Train.csv",), ("Train.csv", "below"), ("checkpoint",)])
def test_a_users_file_is_never_claimed(tmp_path, parts):
    (tmp_path / "checkpoint").mkdir()
    for name in ("Train.csv", "checkpoint/best"):
        (tmp_path / name).write_text("mine")
    before, folder = snapshot(tmp_path), RunFolder(tmp_path)
    with pytest.raises(LogdirError, match=parts[0]):
        folder.claim(*parts)
    folder.clear()
    assert snapshot(tmp_path) == before


def test_a_name_given_up_by_a_rewind_is_the_users_again(tmp_path):
    folder, other = RunFolder(tmp_path), RunFolder(tmp_path, owner="other")
    folder.write(b"x", "early")
    position = folder.position()
    folder.write(b"x", "late")
    other.write(b"x", "others")
    folder.rewind(position)
    assert sorted(snapshot(tmp_path)) == ["early", "others"]
    (tmp_path / "late").write_text("mine")
    folder.clear()
    assert snapshot(tmp_path) == {"late": b"mine"}


def test_a_torn_manifest_line_claims_nothing_and_spoils_no_later_one(tmp_path):
    folder = RunFolder(tmp_path)
    folder.claim("notes.csv")
    manifest = tmp_path / ".jflaxit" / "manifest"
    manifest.write_bytes(manifest.read_bytes()[:-5])
    (tmp_path / "notes").write_text("mine")
    folder.write(b"x", "later")
    folder.clear()
    assert snapshot(tmp_path) == {"notes": b"mine"}


def test_neither_links_nor_a_doctored_manifest_lead_out_of_the_folder(tmp_path):
    outside, folder = tmp_path / "outside", RunFolder(tmp_path / "log")
    outside.mkdir()
    (outside / "1.png").write_text("mine")
    folder.claim("checkpoint").symlink_to(outside)
    folder.claim("plots", "1.png").parent.rmdir()
    (folder.root / "plots").symlink_to(outside)
    (folder.root / "notes").write_text("mine")
    with pytest.raises(LogdirError, match="link"):
        folder.write(b"x", "plots", "1.png")
    with open(folder.root / ".jflaxit" / "manifest", "a") as manifest:
        for name in ("../outside/1.png", outside, "..", ".", "a/..", "plots/../../outside"):
            manifest.write(f"\nrun|{name}|")
    folder.clear()
    assert snapshot(outside) == {"1.png": b"mine"} and (folder.root / "notes").exists()


@given(st.sets(st.text(), min_size=1, max_size=5))
@example({"", ".", "..", "../x", "/x", "a/b", "a%2Fb", "a\nb|", ".jflaxit", "NUL.csv", "\udc80", "\0"})
@example({"é" * 300 + "a" + "é" * 300, "é" * 300 + "b" + "é" * 300})
def test_any_texts_become_distinct_files_inside_the_folder(texts):
    with tempfile.TemporaryDirectory() as root:
        folder = RunFolder(root)
        paths = {folder.write(b"x", text).resolve() for text in texts}
        assert len(paths) == len(texts) and {path.parent for path in paths} == {Path(root).resolve()}
        folder.clear()
        assert snapshot(Path(root)) == {}


def test_a_failed_replacement_keeps_the_old_file(tmp_path):
    folder = RunFolder(tmp_path)
    path = folder.write(b"old", "file")
    with pytest.raises(KeyboardInterrupt), folder.replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and not list(tmp_path.rglob("*.partial"))


def test_a_logdir_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "log").touch()
    with pytest.raises(LogdirError, match="not a folder"), RunFolder(tmp_path / "log").lock():
        pass


def test_a_second_run_in_the_process_is_refused_even_after_an_overwrite(tmp_path):
    first = RunFolder(tmp_path)
    with first.lock():
        first.clear()
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        for second in (first, RunFolder(tmp_path)):
            with pytest.raises(LogdirError, match="Another run"), second.lock():
                pass
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    with RunFolder(tmp_path).lock():
        assert not first.holds_run


def test_the_lock_of_a_killed_process_is_free(tmp_path):
    code = f"from jflaxit.logdir import *\nwith RunFolder({str(tmp_path)!r}).lock(): input('held\\n')"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"held\n"
        with pytest.raises(LogdirError, match="Another run"), RunFolder(tmp_path).lock():
            pass
        run.kill()
    with RunFolder(tmp_path).lock():
        pass

import csv
import json
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jflaxit.errors import ConfigError, LogdirError
from jflaxit.logdir import RunFolder
from jflaxit.monitor import Loger


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_late_key_keeps_the_columns_aligned(tmp_path):
    loger = Loger(tmp_path)
    loger.write(1, 1, {"a": 1.5, "note": 'two\nlines, "quoted"'}, "Train")
    loger.write_rows("Train", [2, 3], 3, {"b": np.array([7, 8]), "a": np.float32([0.1, 0.2])})
    loger.write(4, 3, {"step": jnp.array([9]), "a": jnp.bfloat16(0.5)}, "Train")
    assert read(tmp_path / "Train.csv") == [
        ["step", "current_epoch", "a", "note", "b", "step.1"],
        ["1", "1", "1.5", 'two\nlines, "quoted"', "", ""],
        ["2", "3", "0.1", "", "7", ""],
        ["3", "3", "0.2", "", "8", ""],
        ["4", "3", "0.5", "", "", "9"],
    ]


def test_float32_values_read_back_exactly_and_alike_in_bulk_or_alone(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**32, 1000, np.uint32).view(np.float32)
    values[:4] = np.nan, np.inf, -np.inf, -0.0
    loger = Loger(tmp_path)
    loger.write_rows("bulk", range(1000), 1, {"x": values})
    for step, value in enumerate(values):
        loger.write(step, 1, {"x": value}, "alone")
    np.testing.assert_array_equal(
        np.loadtxt(tmp_path / "bulk.csv", "f", delimiter=",", skiprows=1)[:, 2], values
    )
    assert read(tmp_path / "bulk.csv") == read(tmp_path / "alone.csv")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-A1", "@SUM(A1)", " =1", "\t1", "'=1"])
def test_text_like_a_formula_stays_text_and_numbers_stay_numbers(tmp_path, text):
    Loger(tmp_path).write(1, 1, {text: text, "array": np.array(text), "number": -1.5}, "T")
    header, row = read(tmp_path / "T.csv")
    assert header[2] == f"'{text}" and row[2:] == [f"'{text}", f"'{text}", "-1.5"]


def test_a_configuration_gets_a_row_only_when_it_changes_even_across_processes(tmp_path):
    configs = [{"lr": 0.1, "x": float("nan")}] * 2 + [{"lr": 0.05, "x": (1, 2)}] * 2 + [{"lr": 0.05}]
    for epoch, config in enumerate(configs):
        Loger(tmp_path).regist_config("opt", config, epoch * 10, epoch)
    rows = [["0", "0", "0.1", "nan"], ["20", "2", "0.05", "(1, 2)"], ["40", "4", "0.05", ""]]
    assert read(tmp_path / "opt.csv")[1:] == rows


VALUES = st.sampled_from([0.5, None, "", "a,", 'q"\n', "\r", "é,,"])
CALLS = st.lists(
    st.tuples(
        st.sampled_from(["A", "B", "x/y"]), st.dictionaries(st.sampled_from(["a", "=b", 'c,"\n']), VALUES)
    ),
    max_size=5,
)


@settings(max_examples=60)
@given(before=CALLS, lost=CALLS, after=CALLS, torn=st.sampled_from([b"", b"9,9,0.", b'9,9,"open\n']))
def test_after_a_rewind_the_files_equal_an_uninterrupted_runs(before, lost, after, torn):
    def play(loger, calls):
        for step, (tag, values) in enumerate(calls):
            loger.write(step, 1, values, tag)
            loger.regist_config(f"{tag} config", values, step, 1)

    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as resumed:
        loger = Loger(whole)
        play(loger, before)
        play(loger, after)

        loger = Loger(resumed)
        play(loger, before)
        position = json.loads(json.dumps(loger.position()))
        play(loger, lost)
        for path in Path(resumed).glob("*.csv"):
            path.write_bytes(path.read_bytes() + torn)
        loger = Loger(resumed)
        loger.rewind(position)
        play(loger, after)

        first, second = (
            {p.name: p.read_bytes() for p in Path(root).glob("*.csv")} for root in (whole, resumed)
        )
        assert first == second


def test_a_file_saved_again_by_a_spreadsheet_still_rewinds(tmp_path):
    loger, path = Loger(tmp_path), tmp_path / "T.csv"
    loger.write_rows("T", [1, 2], 1, {"a": [1, 2]})
    position = loger.position()
    loger.write(3, 1, {"a": 3}, "T")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    loger.rewind(position)
    loger.write(3, 1, {"a": 4}, "T")
    assert path.read_bytes() == b"step,current_epoch,a\n1,1,1\n2,1,2\n3,1,4\n"


def test_a_closed_loger_appends_and_starts_anew_after_an_overwrite(tmp_path):
    loger = Loger(tmp_path / "log")
    loger.position()
    assert not list(tmp_path.iterdir())
    for step in (1, 2):
        loger.write(step, 1, {"a": 1}, "T")
        loger.close()
    assert len(read(loger.logdir / "T.csv")) == 3
    RunFolder(loger.logdir).clear()
    loger.write(5, 1, {"b": 1}, "T")
    assert read(loger.logdir / "T.csv") == [["step", "current_epoch", "b"], ["5", "1", "1"]]


def test_a_file_deleted_during_the_run_comes_back_with_its_header(tmp_path):
    loger = Loger(tmp_path)
    loger.write(1, 1, {"a": 1}, "T")
    (tmp_path / "T.csv").unlink()
    loger.write(2, 1, {"a": 2}, "T")
    assert read(tmp_path / "T.csv") == [["step", "current_epoch", "a"], ["2", "1", "2"]]


def test_a_run_in_a_folder_emptied_by_hand_rewinds_like_any_other(tmp_path):
    Loger(tmp_path).write(1, 1, {"a": 1}, "Valid")
    (tmp_path / "Valid.csv").unlink()
    loger = Loger(tmp_path)
    position = loger.position()
    loger.write(1, 1, {"a": 2}, "Valid")
    loger.rewind(position)
    assert not list(tmp_path.glob("*.csv"))


def test_a_users_table_and_ragged_columns_are_refused(tmp_path):
    (tmp_path / "Train.csv").write_text("mine")
    with pytest.raises(LogdirError, match=r"Train\.csv"):
        Loger(tmp_path).write(1, 1, {"a": 1}, "Train")
    assert (tmp_path / "Train.csv").read_text() == "mine"
    with pytest.raises(ConfigError, match="T/a has shape"):
        Loger(tmp_path).write_rows("T", [1, 2], 1, {"a": np.zeros(3)})

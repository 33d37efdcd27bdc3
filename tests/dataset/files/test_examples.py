"""The examples that read users' files learn small, made-up ones."""

import runpy
from pathlib import Path

import pytest

from jflaxit.dataset.files.table import read_table

EXAMPLES = Path(__file__).parents[3] / "examples"


def final_accuracy(name, table, *options):
    logdir = table.parent / "log"
    runpy.run_path(str(EXAMPLES / name))["main"]([str(table), "--logdir", str(logdir), *options])
    return float(read_table(logdir / "Valid.csv", ["ACC"]).text("ACC")[-1])


@pytest.mark.extended
def test_the_image_example_tells_dark_from_light(write, paint):
    rows = [f"{paint(f'{i}.png', i + 160 * (i % 2)).name},{('dark', 'light')[i % 2]}\n" for i in range(80)]
    table = write("path,label\n" + "".join(rows))
    assert final_accuracy("image_table.py", table, "--size", "8", "--epochs", "12") == 1


@pytest.mark.extended
def test_the_text_example_tells_praise_from_blame(write):
    rows = [f'"Film {i}, it was {("awful", "great")[i % 2]}!",{i % 2}\n' for i in range(80)]
    table = write("review,label\n" + "".join(rows))
    assert (
        final_accuracy("review_sentiment.py", table, "--text", "review", "--words", "6", "--epochs", "6") == 1
    )


def test_the_table_example_combines_a_number_and_a_category(write):
    rows = [f"{(-1) ** i * (5 + i / 80)},{'ab'[i // 2 % 2]},{(i + i // 2) % 2}\n" for i in range(80)]
    table = write("amount,kind,label\n" + "".join(rows))
    assert final_accuracy("numeric_table.py", table) == 1

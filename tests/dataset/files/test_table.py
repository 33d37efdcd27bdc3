import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jflaxit.dataset.files.table import read_table
from jflaxit.errors import ConfigError, DataError, MissingDataError

CLEAN = 'text,label\n"Très bon, un café crème délicieux",good\nnull,NA\n007,None\n'
TEXTS, LABELS = ["Très bon, un café crème délicieux", "null", "007"], ["good", "NA", "None"]


def columns(path, names=("text", "label")):
    table = read_table(path, names)
    return [table.text(name) for name in names]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\n\n") + ",\n  \n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("text,label", " TEXT , Label "),
        CLEAN.replace('",good', '" ,  good '),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("null", "text,label\nnull"),
        "Reviews, by label\n\nexported,2024\nlabel,\n" + CLEAN,
        *(
            f"sep={s}\ntext{s}label\n{TEXTS[0]}{s}good\nnull{s}NA\n007{s}None\n".replace("sep=\t\n", "")
            for s in ";\t|"
        ),
        f'"label"\t"text"\n"good"\t"{TEXTS[0]}"\n"NA"\t"null"\n"None"\t"007"\n',
        f',label, text\n0, good, "{TEXTS[0]}"\n1, NA, null\n2, None, 007\n',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(write, text):
    assert columns(write(text)) == [TEXTS, LABELS]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_the_encodings_of_spreadsheets_give_the_clean_result(write, encoding):
    assert columns(write(CLEAN, encoding=encoding)) == [TEXTS, LABELS]


def test_an_accent_far_down_an_ascii_file_is_read(write):
    assert columns(write("text,label\n" + f"{'plain ' * 50},x\n" * 1000 + "é,y\n"))[0][-1] == "é"


SENTENCES = [
    '"An open quote',
    "plain",
    'a 5" screen',
    '"Two" quoted "words"',
    'closed"',
    '"open again',
    "end",
]


@pytest.mark.parametrize("line", ["{text}\t{label}\n", "{label}\t{text}\n"])
@pytest.mark.parametrize("sentences", [SENTENCES, ['"opens', "plain", 'closes"'], ['"', '"', "x"]])
def test_with_tabs_every_line_is_a_row_whatever_its_quotes(write, line, sentences):
    rows = [("text", "label"), *((text, i % 2) for i, text in enumerate(sentences))]
    path = write("".join(line.format(text=text, label=label) for text, label in rows))
    assert columns(path)[0] == sentences


def test_positions_read_a_file_without_a_header(write):
    path = write("".join(f"{text}, really\t{i % 2}\n" for i, text in enumerate(SENTENCES)))
    assert columns(path, (0, -1)) == [[f"{text}, really" for text in SENTENCES], list("0101010")]


def test_a_single_column_keeps_its_commas(write):
    assert columns(write('text\none, two\n"three,\nfour"\n'), ["text"]) == [["one, two", "three,\nfour"]]


def test_a_line_break_in_a_quoted_cell_stays_in_it(write):
    assert columns(write('text,label\n"Hi,\nthanks",a\nbye,b\n'))[0] == ["Hi,\nthanks", "bye"]


def test_a_long_document_is_one_cell(write):
    assert len(columns(write(f"text,label\n{'x' * 200_000},a\n"))[0][0]) == 200_000


@given(
    st.lists(st.text("ab ,;|\"'\\\né", min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, separator, quoting):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, quoting=quoting)
    writer.writerows([("text", "label"), *((f"<{text}>", i) for i, text in enumerate(texts))])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(buffer.getvalue().encode())
    assert columns(path)[0] == [f"<{text}>" for text in texts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\na,x\n\nb, c,y\n", "row 4, column 3: the row has 3"),
        ("text,label\na,x\nb\n", "row 3, column 2: the row has 1"),
        ('text,label\na,x\n"cut off, here', "row 3: a quote"),
        ('text,label\na,x\n"opens,x\nb,y\ncloses",y\n', "row 3: a quote"),
        ('label,text\nx,a\nx,"opens\nx,b\ny,closes"\n', "row 3: a quote"),
        ("text,label\na,1\nb,2\nTotal,3\n", "row 4.*totals"),
        ("My title\nreview;stars\na;1\nb;2\n", r"no column 'text'.*\['review', 'stars'\]"),
        ("text,label,label\na,x,y\n", "2 columns called 'label'"),
        ("text,label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_place(write, text, message):
    with pytest.raises(DataError, match=message):
        columns(write(text))


def test_what_is_not_a_text_table_is_refused(write, paint, tmp_path):
    with pytest.raises(DataError, match="Save it as CSV"):
        columns(write("PK", "book.xlsx"))
    with pytest.raises(DataError, match="not text"):
        columns(paint("photo.png"))
    with pytest.raises(MissingDataError, match=r"absent\.csv"):
        columns(tmp_path / "absent.csv")
    with pytest.raises(ConfigError, match="DataFrame"):
        columns([("a", "b")])
    with pytest.raises(ConfigError, match="different"):
        columns(write(CLEAN), ("text", "Text"))


def test_a_dict_of_columns_is_a_table():
    assert columns({"Text": ["a", None], "label": np.array([1.0, np.nan])}) == [["a", ""], ["1", ""]]


@pytest.mark.extended
def test_a_dataframe_keeps_its_index_and_its_gaps():
    import pandas as pd

    frame = pd.DataFrame({"text": pd.array(["a", None], "string"), "label": pd.array([1, None], "Int64")})
    frame.index = [10, 20]
    assert columns(frame) == [["a", ""], ["1", ""]]
    assert "row 20, column 'label'" in read_table(frame, ["label"]).where(1, "label")

import io
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from sopeval.core.errors import UsageError
from sopeval.core.files import read_text
from sopeval.core.tabular import read_table
from sopeval.domain.loader import load_domain
from sopeval.domain.tasks import read_tasks

CLEAN = 'id,zip,note\n1,02101,None\n2,10001,"café, NA"\n'
CELLS = [{"id": "1", "zip": "02101", "note": "None"}, {"id": "2", "zip": "10001", "note": "café, NA"}]


def read(data, numbers=None):
    Path("t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return [row.cells for row in read_table(Path("t.csv"), ["id", "zip", "note"], numbers=numbers)]


def workbook(**sheets):
    """A cell is a value, or a value and its number format."""
    book = Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for line, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(line, column, value).number_format = number_format
    book.save(saved := io.BytesIO())
    return saved.getvalue()


SHEET = [["Cases"], [], ["ID", "Zip", "Note"], [1, (2101, "00000"), "None"], [], [2.0, 10001, "café, NA"]]
JSONL = '{"id": 1, "zip": "02101", "note": "None"}\r\n\r\n{"ID": 2, "Zip": 10001, "note": "café, NA"}'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        "sep=;\nid;zip;note\n1;02101;None\n2;10001;café, NA\n",
        "Cases, March, all\n\nid;zip;note\n1;02101;None\n2;10001;café, NA\n",
        "id|zip|note\n1|02101|None\n2|10001|café, NA\n",
        "id\tzip\tnote\t\n1\t02101\tNone\t\n2\t10001\tcafé, NA\t\n",
        "Cases, March\n\n" + CLEAN.replace("id,zip,note\n", " ID , Zip,NOTE\n,,\n"),
        JSONL,
        JSONL.encode("utf-16"),
        pytest.param(workbook(Notes=[["Read me"]], Cases=SHEET), id="xlsx"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved):
    assert read(saved) == CELLS


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace("zip", "code"), "no column named zip"),
        (CLEAN.replace('"', ""), "line 3: 4 cells under 3 columns"),
        (CLEAN.replace('NA"', "NA"), "line 3: .* Check the quotes"),
        (CLEAN.replace("note", "note,ZIP"), "two columns are named"),
        (b"PK\x03\x04\x00\x00\x81", "not text"),
        (CLEAN.encode("utf-16-le"), "UTF-16 with a BOM"),
        (b"\xd0\xcf\x11\xe0", "Save it as plain .xlsx"),
        (JSONL[:-1], "line 3: not a JSON object"),
        (JSONL.replace('"Zip"', '"id"'), "line 3: two columns are named"),
        (JSONL.replace("note", "n"), "no column named note"),
        pytest.param(workbook(A=SHEET, B=SHEET), "sheets 'A' and 'B' both hold", id="two sheets"),
        pytest.param(workbook(A=[*SHEET, [3, "=1+1"]]), "cell B7: a formula", id="formula"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(saved, message):
    with pytest.raises(UsageError, match=message):
        read(saved)


def test_a_file_over_the_limit_is_refused():
    Path("big").write_text("x" * 11)
    with pytest.raises(UsageError, match="over the limit"):
        read_text(Path("big"), limit=10)


def test_cells_keep_their_value_as_it_was_written():
    row = [(12.5, "0.00"), (0.1 + 0.2, "0"), (datetime(2024, 2, 1), "dd/mm/yyyy")]
    assert read(workbook(A=[["id", "zip", "note"], row])) == [
        {"id": "12.50", "zip": "0.3", "note": "2024-02-01"}
    ]
    assert read('{"id": 12.50, "zip": null, "note": [1.5, "a"]}\n{"id": true}') == [
        {"id": "12.50", "zip": "", "note": '[1.5, "a"]'},
        {"id": "true", "zip": "", "note": ""},
    ]


def test_a_decimal_comma_is_read_only_in_a_declared_column_that_proves_it(capsys):
    assert read("id;zip;note\n12,5;1,250;3,7\n1,250;7;2,5\n", numbers=["ID", "zip"]) == [
        {"id": "12.5", "zip": "1,250", "note": "3,7"},
        {"id": "1.250", "zip": "7", "note": "2,5"},
    ]
    assert "3,7 in note is read as text" in capsys.readouterr().err


def test_the_delimiter_is_the_headers_whatever_the_cells_hold():
    rows = read("id;zip;note;Total, net\n1;2;['a', 'b', 'c'];3,5\n")
    assert rows == [{"id": "1", "zip": "2", "note": "['a', 'b', 'c']", "Total, net": "3,5"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@given(st.text('aÜé€£“”™½ ,;#{"\n', max_size=12))
def test_short_text_is_decoded_rightly(encoding, text):
    text = text.replace("Ü", "Üb").replace("é", "és")  # in Windows-1252, `Ü£` is also valid UTF-8
    Path("t").write_bytes(text.encode(encoding))
    assert read_text(Path("t"), limit=100) == text


def test_an_output_a_next_line_or_a_tool_declares_a_number_column():
    Path("domain.toml").write_text('id_column = "id"\ninputs = ["id", "weight", "rate", "sizes"]')
    Path("a.sop.md").write_text(
        "### 1. A\n**Expected Output:**\n- `fee` (number; answer)\n"
        "**Next:**\n- If `weight` is above 2, finish."
    )
    Path("tools.py").write_text(
        "from sopeval import tool\n@tool\ndef quote(rate: float | None, sizes: list[float]):\n    'Quote.'"
    )
    Path("tasks.csv").write_text("id;weight;rate;sizes;fee\n1;2,5;0,1;3,7;9,99")
    (row,) = read_tasks(load_domain(Path.cwd()), Path("tasks.csv"))
    assert row.cells == {"id": "1", "weight": "2.5", "rate": "0.1", "sizes": "3,7", "fee": "9.99"}

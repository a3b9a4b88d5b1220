from pathlib import Path

import pytest

from sopeval.errors import UsageError
from sopeval.files.table import read_table
from sopeval.files.text import read_text

CLEAN = 'id,zip,note\n1,02101,None\n2,10001,"café, NA"\n'
CELLS = [{"id": "1", "zip": "02101", "note": "None"}, {"id": "2", "zip": "10001", "note": "café, NA"}]


def read(data):
    Path("t.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return [row.cells for row in read_table(Path("t.csv"), ["id", "zip", "note"])]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        "sep=;\nid;zip;note\n1;02101;None\n2;10001;café, NA\n",
        "id\tzip\tnote\t\n1\t02101\tNone\t\n2\t10001\tcafé, NA\t\n",
        "Cases, March\n\n" + CLEAN.replace("id,zip,note\n", " ID , Zip,NOTE\n,,\n"),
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
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(saved, message):
    with pytest.raises(UsageError, match=message):
        read(saved)


def test_a_file_over_the_limit_is_refused():
    Path("big").write_text("x" * 11)
    with pytest.raises(UsageError, match="over the limit"):
        read_text(Path("big"), limit=10)

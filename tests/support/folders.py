"""Domain folders as a user would write them."""

import json
from pathlib import Path

from sopeval.domain.loader import load_domains
from sopeval.domain.scaffold import write_starter
from sopeval.domain.tasks import Selection, load_tasks


def starter(name="refunds"):
    write_starter(Path(name))
    return Path(name)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


def add_column(path, name, cells):
    """Rows past the end of `cells` get a blank."""
    lines = Path(path).read_text().splitlines()
    cells = [name, *cells, *[""] * len(lines)]
    Path(path).write_text("".join(f"{line},{cell}\n" for line, cell in zip(lines, cells, strict=False)))


def task_set(folder="refunds", **selection):
    return load_tasks(load_domains([str(folder)])[0], Selection(**selection))


SCHEMA = {"type": "object", "properties": {"parcel_id": {"type": "string"}}, "required": ["parcel_id"]}
BEDROCK = {"toolSpec": {"name": "weighParcel", "description": "Weigh it.", "inputSchema": {"json": SCHEMA}}}
FLAT = {
    "name": "weighParcel",
    "description": "Weigh it.",
    "parameters": {"parcel_id": {"type": "str", "required": True}},
}
MANAGER = """\
import numpy

print("importing")


class ParcelManager:
    def __init__(self):
        print("starting")

    def weighParcel(self, parcel_id):
        return {"kg": numpy.int64({"007": 31, "008": 2}[parcel_id]), "note": float("nan")}

    def process_tool_call(self, name, arguments):
        return {"weighParcel": self.weighParcel}[name](**arguments)
"""


def bench_folder(spec=BEDROCK, **metadata):
    """A procedure of our own, in SOP-Bench's layout."""
    folder = Path("parcels")
    folder.mkdir()
    (folder / "sop.txt").write_text(
        "Call weighParcel.\nA parcel over 30 kg goes by freight, others by post.\n"
    )
    (folder / "metadata.json").write_text(json.dumps({"output_columns": ["Final Route"]} | metadata))
    (folder / "toolspecs.json").write_text(json.dumps([spec], indent=1))
    (folder / "tools.py").write_text(MANAGER)
    (folder / "data.csv").write_text("parcel_id,zip,Final Route\n007,02101,freight\n008,10001,post\n")
    return folder

import sqlite3
from contextlib import closing
from typing import Literal

import pandas as pd
import pytest
from pydantic import BaseModel, Field

from sopeval import BadCall, Dataset, tool
from sopeval.core.tools import as_json
from sopeval.domain.tools.lookup import Column, integer, lookup, text


class Item(BaseModel):
    title: str


@tool
def book(data: Dataset, room: str, nights: int, items: list[Item], meal: Literal["a", "b"] | None = None):
    """Book a room."""
    return [len(data.rows), room, nights, items, meal]


def test_the_schema_is_whole_and_hides_the_dataset():
    item = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
    meal = {"type": "string", "enum": ["a", "b"]}
    flat = {
        "type": "object",
        "properties": {
            "room": {"type": "string"},
            "nights": {"type": "integer"},
            "items": {"type": "array", "items": item},
            "meal": meal,
        },
        "required": ["room", "nights", "items"],
    }
    assert book.spec.flat.parameters == flat
    flat["properties"]["items"]["items"] = {"$ref": "#/$defs/Item"}
    flat["properties"]["meal"] = {"anyOf": [meal, {"type": "null"}], "default": None}
    assert book.spec.parameters == flat | {"$defs": {"Item": item | {"title": "Item"}}}
    assert book.spec.arguments["meal"] == meal | {"default": None}


@tool
def ship(
    note: str | None,
    code: str = Field(pattern="^[A-Z]+$", description="The depot's code"),
    origin: str = Field(default="north", alias="from"),
    tags: list[str] = Field(default_factory=list),  # noqa: B008
    most: int | None = 5,
    to: int | list[int] = 0,
):
    tags.append("seen")
    return [note, code, origin, tags, most, to]


def test_fields_unions_and_nulls_mean_what_pydantic_says():
    schema, given = ship.spec.parameters, {"note": None, "code": "AB"}
    assert schema["required"] == ["note", "code"]
    assert schema["properties"]["code"] == {
        "type": "string",
        "pattern": "^[A-Z]+$",
        "description": "The depot's code",
    }
    for _ in range(2):
        assert ship.run(Dataset([]), given | {"from": None}) == [None, "AB", "north", ["seen"], 5, 0]
    more = {"from": "south", "most": None, "to": "[1, 2]"}
    assert ship.run(Dataset([]), given | more) == [None, "AB", "south", ["seen"], None, [1, 2]]
    with pytest.raises(BadCall, match="Argument code: String should match"):
        ship.run(Dataset([]), given | {"code": "ab"})


class Plain:
    def __init__(self):
        self.state, self._hidden = "open", 1


def test_a_result_is_whole_or_names_what_is_left_out():
    table = pd.DataFrame(
        {"n": range(100), "note": ["x" * 99, None] * 50, "at": [pd.Timestamp(0), pd.NaT] * 50}
    )
    rows = as_json({"rows": table})["rows"]
    assert len(rows) == 100 and rows[0] == {"n": 0, "note": "x" * 99, "at": "1970-01-01T00:00:00"}
    assert rows[99] == {"n": 99, "note": None, "at": None} == as_json(table.iloc[99])
    assert as_json(table.groupby("note").n.agg(["max"])) == [{"note": "x" * 99, "max": 98}]
    assert as_json(pd.DataFrame([[1, 2]], columns=["a", "a"])) == [["a", "a"], [1, 2]]
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        assert as_json(database.execute("select 1 as n").fetchall()) == [{"n": 1}]
    assert as_json([Plain(), b"\xff\xd8", "caf\udce9", object()]) == [
        {"state": "open"},
        "[2 bytes of binary data, which cannot be shown as text]",
        "caf\\udce9",
        "[a value of type object, which cannot be shown as text]",
    ]


def test_arguments_are_converted_as_models_write_them():
    arguments = {"room": 12, "nights": "2", "items": '[{"title": "cot"}]', "meal": None}
    assert book.run(Dataset([{}]), arguments) == [1, "12", 2, [{"title": "cot"}], None]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nights": "two"}, "Argument nights"),
        ({"room": None}, "needs a value for: room"),
        ({"data": 1}, "no argument data"),
        ({"items": [{}]}, "items.0.title"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(BadCall, match=message):
        book.run(Dataset([]), {"room": "1", "nights": 1, "items": []} | change)


def test_a_lookup_prefers_the_tasks_own_row_and_never_reveals_a_value_in_an_error():
    get = lookup(
        "get", "", key="id", matching={"pin": str}, returns={"id": text, "n": Column("count", integer)}
    )
    rows = [{"id": "a", "pin": "secret", "count": "1.0"}, {"id": "a", "pin": "secret", "count": ""}]
    data = Dataset(rows)
    assert get.run(data, {"id": "a", "pin": "secret"}) == {"id": "a", "n": 1}
    assert get.run(data.for_task(rows[1]), {"id": "a", "pin": "secret"}) == {"id": "a", "n": None}
    with pytest.raises(BadCall, match="pin 'guess' does not match") as refusal:
        get.run(data, {"id": "a", "pin": "guess"})
    assert "secret" not in str(refusal.value)

from typing import Literal

import pytest
from pydantic import BaseModel

from sopeval import BadCall, Dataset, tool
from sopeval.domain.tools.lookup import Column, integer, lookup, text


class Item(BaseModel):
    title: str


@tool
def book(data: Dataset, room: str, nights: int, items: list[Item], meal: Literal["a", "b"] | None = None):
    """Book a room."""
    return [len(data.rows), room, nights, items, meal]


def test_the_schema_is_flat_and_hides_the_dataset():
    item = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
    assert book.spec.parameters == {
        "type": "object",
        "properties": {
            "room": {"type": "string"},
            "nights": {"type": "integer"},
            "items": {"type": "array", "items": item},
            "meal": {"type": "string", "enum": ["a", "b"]},
        },
        "required": ["room", "nights", "items"],
    }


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

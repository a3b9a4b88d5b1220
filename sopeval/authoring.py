"""Parts for writing a domain's mock tools and its task generator. The built-in domains use only these.

Example:
    from sopeval.authoring import integer, lookup

    get_risk = lookup("get_risk", "Get an order's risk.", key="order_id", returns={"score": integer})
"""

from sopeval.core.values import Json, structure, values_equal
from sopeval.domain.generate import deck, serials
from sopeval.domain.tools.lookup import (
    Column,
    Reader,
    boolean,
    decimal,
    find_row,
    integer,
    lookup,
    nested,
    refuse_empty,
    refuse_mismatch,
    text,
)
from sopeval.domain.tools.tool import Row, make_tool, suggesting

__all__ = [
    "Column",
    "Json",
    "Reader",
    "Row",
    "boolean",
    "decimal",
    "deck",
    "find_row",
    "integer",
    "lookup",
    "make_tool",
    "nested",
    "refuse_empty",
    "refuse_mismatch",
    "serials",
    "structure",
    "suggesting",
    "text",
    "values_equal",
]

"""Addresses inside the HTML report."""

from urllib.parse import urlencode

from sopeval.analysis.table import DOMAIN_MEAN, POOLED, Row


def trials_link(row: Row) -> str:
    """The list of the trials behind a row. Those of a comparison are listed against its baseline."""
    filters = {name: row.get(name) for name in ("model", "domain", "mode")}
    if filters["domain"] in (POOLED, DOMAIN_MEAN):
        del filters["domain"]
    if row.get("baseline") != row.get("mode"):
        filters["against"] = row.get("baseline")
    return "#trials?" + urlencode({name: value for name, value in filters.items() if value is not None})

"""Write a value for people to read."""

from sopeval.analysis.table import Unit
from sopeval.terminal import printable
from sopeval.values import Json

UNDEFINED = "-"


def show(value: Json, unit: Unit) -> str:
    if value is None:
        return UNDEFINED
    match unit:
        case "name" | "text":
            return printable(str(value))
        case "count":
            return f"{value:,}"
        case "rate":
            return f"{value:.1%}"
        case "points":
            return f"{100 * value:+z.1f}"
        case "p":
            return "<0.001" if value < 0.001 else f"{value:.3f}"
        case "ratio":
            return f"{value:.2f}x"
        case "usd":
            return f"${value:.4f}" if value >= 0.001 else f"${value:.6f}"
        case "number":
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

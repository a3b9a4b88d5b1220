"""Wrap text for a terminal."""

from rich.cells import cell_len, chop_cells

from sopeval.terminal import printable


def wrap(text: str, width: int, first: str = "", rest: str = "") -> list[str]:
    """Lines of at most `width` terminal cells, the first after the prefix `first` and the others `rest`."""
    room = max(1, width - max(len(first), len(rest)))
    lines: list[str] = []
    for piece in (piece for word in printable(text).split() for piece in chop_cells(word, room)):
        if lines and cell_len(lines[-1]) + 1 + cell_len(piece) <= room:
            lines[-1] += f" {piece}"
        else:
            lines.append(piece)
    return [(rest if number else first) + line for number, line in enumerate(lines)]

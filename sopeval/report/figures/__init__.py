"""Figures, drawn from tables. Each is one module here, which `export` finds by itself.

A figure's module has `TITLE`, `CAPTION`, `TABLE` (the name of the table that it needs) and
`draw(tables) -> Figure`, which may raise `style.NothingToDraw` with the reason. It may set `ORDER`.
"""

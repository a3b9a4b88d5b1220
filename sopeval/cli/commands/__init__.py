"""One module for each command, found by `main`.

A module's docstring is its help: a summary line, then examples. It defines `configure(parser)`, and
`execute(args)`, which returns the exit status.
"""

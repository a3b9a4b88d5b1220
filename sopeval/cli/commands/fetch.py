"""Download SOP-Bench's official tasks into your cache. Later commands then use them.

examples:
  sopeval fetch
  SOPEVAL_CACHE=/data/cache sopeval fetch
"""

import argparse

from sopeval.core.errors import notice

LICENCE = (
    "SOP-Bench (Nandi et al., github.com/amazon-science/SOP-Bench) is licensed under CC BY-NC 4.0: "
    "credit its authors, and do not use it commercially. The full licence is saved with the data."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", metavar="URL", help="a mirror of the repository's files (default: GitHub)")


def execute(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import Progress

    from sopeval.domain.official import SOURCE, cache_folder, checksums, download, is_intact

    folder, expected = cache_folder(), checksums()
    notice(LICENCE)
    if is_intact(folder, expected):
        notice("The data is already there, and matches its checksums.")
    else:
        console = Console(stderr=True)
        with Progress(console=console, disable=not console.is_terminal) as progress:
            bar = progress.add_task("SOP-Bench", total=len(expected))
            download(args.url or SOURCE, folder, expected, lambda: progress.advance(bar))
    print(folder)
    return 0

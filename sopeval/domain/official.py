"""Find SOP-Bench's data, which users download themselves."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from sopeval.errors import UsageError

COMMIT = "2fdce4c57e6b02b725d5437ec079c142cffd8e07"
TASK_FILE = "test_set_with_outputs.csv"
_INSIDE_CHECKOUT = Path("src/amazon_sop_bench/benchmarks/data")


def cache_folder() -> Path:
    """Where `sopeval fetch` keeps the data."""
    root = os.environ.get("SOPEVAL_CACHE") or user_cache_path("sopeval")
    return Path(root).expanduser() / f"sop-bench-{COMMIT[:7]}"


def data_folder(given: Path | None) -> Path | None:
    """The folder that `--data` or SOPEVAL_DATA names, or else what `sopeval fetch` cached, if anything."""
    source, folder = "--data", given
    if folder is None and os.environ.get("SOPEVAL_DATA"):
        source, folder = "SOPEVAL_DATA", Path(os.environ["SOPEVAL_DATA"])
    if folder is None:
        return cache_folder() if cache_folder().is_dir() else None
    folder = folder.expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"{source}: there is no folder {folder}. Point it at a checkout of SOP-Bench, "
            "or leave it out and run `sopeval fetch`, or use generated tasks."
        )
    return folder.resolve()


def domain_folder(data: Path, domain: str) -> Path:
    """Where a domain's official files are, in a folder of domains or a checkout of SOP-Bench."""
    for folder in _places(data, domain):
        if (folder / TASK_FILE).is_file():
            return folder
    raise UsageError(
        f"{data} has no {domain}/{TASK_FILE}. Point --data at a checkout of SOP-Bench, "
        "or use --tasks generated."
    )


def informal_sop(domain: Path, given_data: Path | None) -> Path | None:
    """The `sop.txt` in a domain's own folder, or else among its official files."""
    data = data_folder(given_data)
    paths = (folder / "sop.txt" for folder in [domain, *(_places(data, domain.name) if data else [])])
    return next((path for path in paths if path.is_file()), None)


def _places(data: Path, domain: str) -> list[Path]:
    return [data / domain, data / _INSIDE_CHECKOUT / domain, *([data] if data.name == domain else [])]

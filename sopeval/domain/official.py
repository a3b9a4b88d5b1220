"""Find SOP-Bench's data, which users download themselves."""

import hashlib
import http.client
import os
import shutil
import tempfile
import urllib.request
from collections.abc import Callable, Mapping
from importlib.resources import files
from pathlib import Path

from platformdirs import user_cache_path

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE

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


SOURCE = f"https://raw.githubusercontent.com/amazon-science/SOP-Bench/{COMMIT}"
_LARGEST_FILE = 4 * MEGABYTE
_TIMEOUT_SECONDS = 20


def checksums() -> dict[str, str]:
    """The SHA-256 of each file that we read, by its path in SOP-Bench's repository."""
    lines = files(__package__).joinpath("sop_bench.sha256").read_text(encoding="utf-8").splitlines()
    return {path: digest for digest, path in map(str.split, lines)}


def is_intact(folder: Path, expected: Mapping[str, str]) -> bool:
    return all(
        (folder / path).is_file() and _sha256((folder / path).read_bytes()) == digest
        for path, digest in expected.items()
    )


def download(source: str, folder: Path, expected: Mapping[str, str], on_file: Callable[[], None]) -> None:
    if not source.startswith(("http://", "https://")):
        raise UsageError("--url is not an http(s) address. For a copy on disk, pass --data to each command.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
            staged = Path(scratch, "data")
            for path, digest in expected.items():
                (staged / path).parent.mkdir(parents=True, exist_ok=True)
                (staged / path).write_bytes(_get(f"{source.rstrip('/')}/{path}", digest))
                on_file()
            if folder.exists():  # a damaged copy
                shutil.move(folder, Path(scratch, "old"))
            staged.rename(folder)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}. Set SOPEVAL_CACHE elsewhere."
        ) from None


def _get(url: str, digest: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content: bytes = response.read(_LARGEST_FILE)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UsageError(
            f"Cannot download {url}: {error}. Nothing was saved. Try again, or pass a clone as --data."
        ) from None
    if _sha256(content) != digest:
        raise UsageError(f"{url} does not match its checksum. Nothing was saved. Try again, or check --url.")
    return content


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

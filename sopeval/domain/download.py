"""Download SOP-Bench's data. The folder appears whole and checked, or not at all."""

import hashlib
import http.client
import shutil
import tempfile
import urllib.request
from collections.abc import Callable, Mapping
from importlib.resources import files
from pathlib import Path

from sopeval.domain.official import COMMIT
from sopeval.errors import UsageError
from sopeval.files.text import MEGABYTE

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

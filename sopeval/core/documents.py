"""Read a procedure's text out of a Word or PDF file, with MarkItDown."""

from pathlib import Path

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE

DOCUMENTS = (".docx", ".pdf")
_OTHER_FORMATS = (".doc", ".odt", ".rtf", ".pages")
_LARGEST_DOCUMENT = 50 * MEGABYTE


def is_document(path: Path) -> bool:
    """True for a word processor's file or a PDF, whether or not it can be converted."""
    return path.suffix.casefold() in (*DOCUMENTS, *_OTHER_FORMATS)


def read_document(path: Path, limit: int) -> str:
    """Return a document as Markdown. One with over `limit` characters of text is refused."""
    if (suffix := path.suffix.casefold()) not in DOCUMENTS:
        raise UsageError(f"{path} cannot be converted. Save it as .docx or PDF.")
    if path.stat().st_size > _LARGEST_DOCUMENT:
        raise UsageError(
            f"{path} is over {_LARGEST_DOCUMENT // MEGABYTE} MB. Save a copy without its images."
        )
    no_extra = UsageError(
        f"Reading {path} needs the `documents` extra. In a clone of sopeval, run: "
        "pip install '.[documents]'. Or save it as plain text."
    )
    try:
        from markitdown import MissingDependencyException, StreamInfo
        from markitdown.converters import DocxConverter, PdfConverter
    except ImportError:
        raise no_extra from None
    try:
        with path.open("rb") as file:
            converter = DocxConverter() if suffix == ".docx" else PdfConverter()
            text = str(converter.convert(file, StreamInfo(), escape_underscores=False).markdown)
    except MissingDependencyException:
        raise no_extra from None
    except Exception:  # a damaged file fails in the zip, XML and PDF layers alike
        raise UsageError(
            f"Cannot read {path}: it is damaged, has a password or is no {suffix} file. Save it again."
        ) from None
    if not text.strip():
        raise UsageError(f"{path} has no text. If it is a scan, run it through OCR first.")
    if len(text) > limit:
        raise UsageError(f"{path} has over {limit:,} characters of text. Save just the procedure.")
    return text

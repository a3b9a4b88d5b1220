"""Text in any encoding that a Windows program or a spreadsheet writes."""

import codecs
import re
from pathlib import Path

from sopeval.errors import UsageError

MEGABYTE = 1024 * 1024
_CONFLICT = re.compile(r"^(?:<{7}|>{7})(?: |$)", re.MULTILINE)


def read_text(path: Path, limit: int) -> str:
    """The file's text with `\\n` line ends. A file of more than `limit` bytes is refused unread."""
    try:
        if (size := path.stat().st_size) > limit:
            raise UsageError(
                f"{path} is {size / MEGABYTE:.1f} MB, over the limit of {limit / MEGABYTE:g} MB. "
                "Check that it is the right file, or split it."
            )
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    text = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n")
    if conflict := _CONFLICT.search(text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise UsageError(f"{path}, line {line}: a merge-conflict marker. Resolve the conflict and save.")
    return text


def encoding_of(start: bytes) -> str | None:
    """The Unicode encoding that a file's first bytes prove, or None for UTF-8 or Windows-1252."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def _decode(data: bytes, path: Path) -> str:
    proven = encoding_of(data)
    for encoding in [proven] if proven else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.removesuffix("\x1a")  # the end-of-file mark of old Windows tools
    raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")

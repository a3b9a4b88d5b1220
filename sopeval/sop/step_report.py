"""Read a step's outputs out of its report, in whichever form a model wrote it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from pydantic_core import from_json

from sopeval.core.answers import unwrapped
from sopeval.core.values import Json, normalize_name, number, structure, values_equal
from sopeval.sop.model import Output

_DECORATION = "\"'`* \t"
_LINK = r"[\"'`*]{0,3}[ \t]{0,4}(?:[:=]|\b(?:(?:is|was) )?set to\b|\bis\b:?|\bwas\b)[ \t*]{0,8}"
_SET = r"\bset [\"'`*]{{0,3}}{name}[\"'`*]{{0,3}} to\b[ \t*]{{0,8}}"
# A model that quotes the step's rules has not reported by that: "If `status` is `unpaid`, finish".
_SUPPOSING = re.compile(
    r"(?:(?:^|\. )[ \t*>-]{0,8}(?:if|unless|when|otherwise)\b(?:(?!\. ).)*"
    r"|\b(?:if|unless|whether) [\"'`*]{0,3})\Z",
    re.IGNORECASE,
)
_PROVISO = re.compile(r"(?:(?!because|since)[^,;.(\n]){0,60}\b(?:if|unless|when)\b", re.IGNORECASE)
_LONGEST_SENTENCE = 400
_FLAT_OBJECT = re.compile(r"\{[^{}]*\}")
_REMARK = re.compile(r"[,;(]|\. | (?:because|since|as) ")
_JOINING = re.compile(r" (?:and|and the|the)\Z", re.IGNORECASE)
_FIRST_WORD = re.compile(r"[^\s,;()]+")


def read_report(text: str, outputs: Sequence[Output], sole: Output | None = None) -> dict[str, Json]:
    """Return the outputs that a report gives: as an object, as `name: value` text, or in a plain sentence.

    `sole` is the one output that was asked for, if there is only one. It may stand without its name.
    """
    start, end = text.find("{"), text.rfind("}")
    written = structure(text[start : end + 1]) if 0 <= start < end else None
    found = _in_object(written, outputs) if isinstance(written, dict) else {}
    if written is None:  # there may be several, of which the last is the model's final word
        objects = (structure(each) for each in reversed(_FLAT_OBJECT.findall(text)))
        found = next(filter(None, (_in_object(o, outputs) for o in objects if isinstance(o, dict))), {})
        found = _in_text(text, outputs) | found
    found = found or _in_text(text, outputs)
    if sole and not found and written != {}:
        bare = next(iter(written.values())) if isinstance(written, dict) and len(written) == 1 else text
        value = _fitted(sole, bare) if isinstance(bare, str) else bare
        if is_of_type(sole, value):
            found[sole.name] = value
    return found


def is_of_type(output: Output, value: Json) -> bool:
    """True if a value is of the output's type, or null: an SOP may ask for that where evidence is missing."""
    if values_equal(value, None):
        return True
    if output.labels:
        return any(values_equal(value, label) for label in output.labels)
    if output.kind == "number":
        return number(value) is not None
    if output.kind == "yes/no":
        return values_equal(value, True) or values_equal(value, False)
    return True


def as_declared(output: Output, value: Json) -> Json:
    """Return a value of the output's type, in the form that later steps are shown."""
    if label := next((label for label in output.labels if values_equal(value, label)), None):
        return label
    if not isinstance(value, str) or output.kind == "text":
        return value
    if values_equal(value, None):
        return None
    if output.kind == "yes/no":
        return values_equal(value, True)
    if output.kind == "number" and (exact := number(value)) is not None and abs(exact.adjusted()) < 300:
        return int(exact) if exact == exact.to_integral_value() else float(exact)
    listed = structure(value)
    return value if listed is None else listed


def _in_object(written: dict[str, Json], outputs: Sequence[Output]) -> dict[str, Json]:
    """Find each output by its name or, where the tool's result was pasted, by its place in that."""
    found = {}
    for output in outputs:
        for spelling in (replace(output, result_path=()), output):
            try:
                found[output.name] = spelling.find_in(written)
                break
            except KeyError:
                continue
    return found


def _in_text(text: str, outputs: Sequence[Output]) -> dict[str, Json]:
    """Find each output in prose. A value runs from its name to the next name or the end of the line."""
    marks = []
    for output in outputs:
        name = r"[ _-]".join(map(re.escape, normalize_name(output.name).split("_")))
        matches = list(re.finditer(rf"{_SET.format(name=name)}|(?<!\w){name}{_LINK}", text, re.IGNORECASE))
        if stated := next((match for match in reversed(matches) if _is_stated(match, output)), None):
            marks.append((stated.start(), stated.end(), output))
    marks.sort(key=lambda mark: mark[0])
    ends = [start for start, _, _ in marks[1:]] + [len(text)] if marks else []
    return {
        output.name: _fitted(output, text[begin:end].partition("\n")[0])
        for (_, begin, output), end in zip(marks, ends, strict=True)
    }


def _is_stated(mention: re.Match[str], output: Output) -> bool:
    """True if a mention gives the value, and does not only suppose one. Free text may itself hold an "if"."""
    text, start = mention.string, mention.start()
    before = text[max(0, start - _LONGEST_SENTENCE) : start].rpartition("\n")[2]
    may_hold_if = output.kind in ("text", "list", "set") or any(map(_PROVISO.match, output.labels))
    return not (_SUPPOSING.search(before) or (not may_hold_if and _PROVISO.match(text, mention.end())))


def _fitted(output: Output, written: str) -> Json:
    """Return the value in a stretch of text, without the words that follow it."""
    written = _JOINING.sub("", written.strip(_DECORATION + "\n")).rstrip(_DECORATION + ",;.")
    if output.labels and not is_of_type(output, written):
        before = _REMARK.split(written, maxsplit=1)[0]  # "paid or unpaid" has no such break, and is no label
        readings = (before, unwrapped(written), unwrapped(before))
        return next((each for each in readings if is_of_type(output, each)), written)
    if output.kind in ("number", "yes/no") and (word := _FIRST_WORD.match(written)):
        first = word[0].strip(_DECORATION + "$%").rstrip(".")
        grouped = re.match(r"\$?-?[0-9]{1,3}(?:,[0-9]{3})+(?:\.[0-9]+)?", written)
        first = grouped[0].replace(",", "").lstrip("$") if grouped else first
        return first if is_of_type(output, first) else written
    try:
        return from_json(written, allow_inf_nan=False) if written[:1] in ("[", "{") else written
    except ValueError:
        return written

"""Read an answer that a model stated in words, and so did not submit. `--prose-answers` counts it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from sopeval.answers import GENERIC_NAMES, Answer, without_thinking
from sopeval.sop.model import Output
from sopeval.sop.parser import parse_sop
from sopeval.steps.reading import as_declared, is_of_type, read_report
from sopeval.store.manifest import read_manifest


class ProseReader:
    """Goes by the answer types of the SOPs that a run folder recorded, and never by the right answer."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self._declared = {
            name: parse_sop(entry.sop, folder).answer_fields
            for name, entry in (manifest.domains if manifest else {}).items()
            if entry.sop
        }

    def answer(self, domain: str, names: Iterable[str], replies: Sequence[str]) -> Answer | None:
        """What the latest of the replies that states a whole answer says."""
        declared = self._declared.get(domain, {})
        fields = [declared.get(name) or Output(name, "text", (), None, (), True, "", 0) for name in names]
        return next(filter(None, (stated_answer(reply, fields) for reply in reversed(replies))), None)


def stated_answer(reply: str, fields: Sequence[Output]) -> Answer | None:
    """A reply is read as a step's report is. It needs a value of the right type for every field."""
    text = without_thinking(reply).strip()
    if len(fields) > 1:
        return _whole(read_report(text, fields), fields)
    (field,) = fields
    for name in (field.name, *GENERIC_NAMES):
        named = replace(field, name=name)
        # Any reply would pass for the bare value of a field that has no type to fit.
        sole = None if field.kind in ("text", "list") else named
        if found := _whole(read_report(text, [named], sole), [named]):
            return {field.name: found[name]}
    return None


def _whole(found: Answer, fields: Sequence[Output]) -> Answer | None:
    if all(field.name in found and is_of_type(field, found[field.name]) for field in fields):
        return {field.name: as_declared(field, found[field.name]) for field in fields}
    return None

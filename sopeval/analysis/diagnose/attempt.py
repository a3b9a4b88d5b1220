"""What a diagnosis reads of one trial. Records from other harnesses may lack any of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sopeval.analysis.report.trace.about import answer_fields, calls_and_results, conversations_of
from sopeval.analysis.trials import Record
from sopeval.core.records import HARNESS_TOOLS, TrialKey, result_hash
from sopeval.core.task_message import read_task
from sopeval.core.values import Json, structure, to_text
from sopeval.sop.conformance import Call
from sopeval.sop.model import Step
from sopeval.sop.step_report import is_of_type, read_report


@dataclass(frozen=True)
class Exchange:
    """A call to a domain tool, as the transcript has it."""

    tool: str
    arguments: str
    result: Json


@dataclass(frozen=True)
class Attempt:
    record: Record
    folder: Path

    @property
    def key(self) -> TrialKey:
        return TrialKey(*(self.record[name] for name in TrialKey._fields))

    @property
    def calls(self) -> list[Call]:
        return list(self.record["tool_calls"])

    @property
    def winnable(self) -> bool | None:
        return self.record.get("winnable")

    @property
    def label(self) -> dict[str, Json]:
        return answer_fields(self.record.get("expected"))

    @property
    def answer(self) -> dict[str, Json]:
        return answer_fields(self.record.get("answer"))

    @cached_property
    def faithful(self) -> dict[int, Record]:
        """What a faithful executor does, by step, in order. Empty where its path is unknown."""
        steps = self.record.get("expected_steps") or []
        return {step["step"]: step for step in steps if isinstance(step.get("step"), int)}

    def faithful_outputs(self, step: Step) -> dict[str, Json]:
        outputs = answer_fields(self.faithful.get(step.number, {}).get("outputs"))
        # With no rule for an answer, the record holds the label there, which the SOP need not lead to.
        copied = [o.name for o in step.outputs if o.is_answer and not o.tool and self.winnable is None]
        return {name: value for name, value in outputs.items() if name not in copied}

    def reported(self, step: Step) -> dict[str, Json]:
        """The outputs that the model reported for a step, as far as they can be read."""
        text = self._reports.get(step.number)
        found = read_report(text, step.outputs) if isinstance(text, str) else {}
        return {
            o.name: found[o.name] for o in step.outputs if o.name in found and is_of_type(o, found[o.name])
        }

    @cached_property
    def _reports(self) -> dict[int, Json]:
        steps = self.record.get("steps") or []
        return {step["step"]: step.get("step_output") for step in steps if isinstance(step.get("step"), int)}

    def transcript(self) -> tuple[dict[str, str], list[Exchange]]:
        """The task's inputs and the tools' results, which are in no record. Both are empty without one."""
        conversations = conversations_of(self.record, self.folder)
        opening = next((m for messages in conversations for m in messages if m.get("role") == "user"), {})
        try:
            inputs = read_task(to_text(opening.get("content") or ""))[0]
        except ValueError:  # a mode of the user's own may word the task in its own way
            inputs = {}
        hashes = {call.get("result_hash") for call in self.calls}
        return inputs, [exchange for messages in conversations for exchange in _exchanges(messages, hashes)]


def in_words(answer: Mapping[str, Json]) -> str:
    if len(answer) == 1:
        return to_text(next(iter(answer.values())))
    return ", ".join(f"{name} = {to_text(value)}" for name, value in answer.items()) or "nothing"


def _exchanges(messages: list[Record], hashes: set[Json]) -> Iterator[Exchange]:
    for index in range(len(messages)):
        for call, reply in calls_and_results(messages, index):
            if reply is None or call["name"] in HARNESS_TOOLS:
                continue
            text = to_text(reply.get("content") or "")
            if result_hash(bare := text.rpartition("\n\n")[0]) in hashes:
                text = bare  # a mode added an order after the result
            yield Exchange(call["name"], to_text(call.get("arguments") or ""), structure(text) or text)

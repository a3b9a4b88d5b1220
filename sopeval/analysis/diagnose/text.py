"""Write a diagnosis as text for a terminal."""

from collections.abc import Iterator, Sequence

from sopeval.analysis.diagnose.attribution import CAUSE_WORDS
from sopeval.analysis.diagnose.diagnose import Diagnosis, StepLoss
from sopeval.analysis.report.text import wrap
from sopeval.core.errors import printable

_FAULTS = {"model": "the model", "sop": "the SOP, or the labels", "tools": "the tools", "unclear": "unclear"}
_METRICS = {
    "grounded_tsr": "grounded TSR",
    "raw_tsr": "TSR (raw where a task's expected tools are unknown)",
    "compliant_tsr": "compliant TSR",
    "known_failures": "compliant TSR or more (some trials' compliance is unknown)",
}


def as_text(diagnoses: Sequence[Diagnosis], width: int) -> str:
    return "\n".join("".join(f"{line}\n" for line in _domain(each, width)) for each in diagnoses)


def _domain(diagnosis: Diagnosis, width: int) -> Iterator[str]:
    trials, failed = diagnosis.trials, diagnosis.failed
    summary = f"{diagnosis.domain}: {failed:,} of {trials:,} trials failed"
    summary += (
        f", which loses {100 * failed / trials:.1f} points of {_METRICS[diagnosis.metric]}."
        if failed
        else "."
    )
    if diagnosis.errors:
        summary += f" {diagnosis.errors:,} more ended in an error, and are left out."
    if diagnosis.scripted:
        summary += " It includes a scripted executor, which is no model."
    yield from _wrapped(summary, 0, width)
    for rank, loss in enumerate(diagnosis.steps, 1):
        yield ""
        yield from _wrapped(f"#{rank} {_name(loss)}: {100 * loss.points:.1f} points", 0, width)
        for cause in loss.causes:
            count = f"{cause.trials:,} trial{'' if cause.trials == 1 else 's'}"
            yield from _wrapped(
                f"Fault: {_FAULTS[cause.fault]}; {CAUSE_WORDS[cause.cause]}; {count}", 3, width
            )
            if cause.rule:
                yield from _wrapped(f"Rule: {cause.rule}", 5, width)
            for evidence in cause.evidence:
                yield from _wrapped(evidence, 5, width)
            for example in cause.examples:
                yield from _wrapped(f"- {example.task_id}: {example.detail}", 5, width, hanging=2)
                yield f"       {printable(example.command)}"  # on one line, to be copied


def _name(loss: StepLoss) -> str:
    if loss.step is None:
        return "No known step"
    return f"Step {loss.step}, {loss.title}" if loss.title else f"Step {loss.step}"


def _wrapped(text: str, indent: int, width: int, hanging: int = 0) -> list[str]:
    return wrap(text, max(width, 40), " " * indent, " " * (indent + hanging))

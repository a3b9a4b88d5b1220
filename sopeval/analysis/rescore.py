"""Score a stored trial again with today's reading of answers. No model is called."""

from pathlib import Path

from sopeval.analysis.trials import Record
from sopeval.answers import Answer, gather, is_correct, pick_fields, read_answer
from sopeval.errors import UsageError
from sopeval.records import SUBMIT_ANSWER, Message
from sopeval.store.reader import TRANSCRIPTS_FILE, read_transcript
from sopeval.values import structure


def answer_and_truth(record: Record) -> tuple[Answer | None, Answer] | None:
    """Both keyed by answer field, which another harness may not name. None if the record lacks them."""
    answer, expected = record.get("answer"), record.get("expected")
    if expected in (None, {}) or "answer" not in record:
        return None
    if not isinstance(expected, dict):
        expected = {next(iter(answer), "") if isinstance(answer, dict) else "answer": expected}
    return answer if answer is None or isinstance(answer, dict) else {next(iter(expected)): answer}, expected


def rescored(record: Record, source: Path) -> Record | None:
    """The fields that scoring decides, or None if the record does not hold enough to score it."""
    if record["status"] not in ("ok", "no_answer"):
        return {}
    if (both := answer_and_truth(record)) is None:
        return None
    answer, expected = both
    # A verifying mode may have turned down the answer that a transcript ends with.
    if "transcript_at" in record and (record["status"] == "ok" or not record.get("verified")):
        fields = list({**expected, **(answer or {})})
        answer = _final_answer(_last_reply(record, source.parent), fields) or answer
    status = record["status"] if answer is None else "ok"
    return {"answer": answer, "correct": is_correct(answer, expected), "status": status}


def _last_reply(record: Record, folder: Path) -> Message:
    try:
        transcript = read_transcript(folder, record["transcript_at"])
    except (OSError, ValueError):
        transcript = None
    names = ("model", "domain", "task_id", "mode")
    if transcript is None or any(getattr(transcript, name) != record[name] for name in names):
        raise UsageError(
            f"--rescore: {folder / TRANSCRIPTS_FILE} has no transcript of task {record['task_id']} under "
            f"{record['mode']}. Restore that file, or leave out --rescore."
        )
    messages = [message for conversation in transcript.conversations[-1:] for message in conversation]
    return next((message for message in reversed(messages) if message.get("role") == "assistant"), {})


def _final_answer(reply: Message, fields: list[str]) -> Answer | None:
    calls = [call["function"] for call in reply.get("tool_calls") or []]
    if not calls:
        return read_answer(reply.get("content") or "", fields)
    submitted = [structure(call["arguments"]) for call in calls if call["name"] == SUBMIT_ANSWER]
    parts = [pick_fields(given, fields) for given in submitted if isinstance(given, dict)]
    answer = gather(pair for part in parts for pair in part.items())
    return answer if len(answer) == len(fields) else None

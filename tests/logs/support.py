"""Write one conversation in each format. A conversation is a list of turns, and a turn a list of calls."""

import json
from pathlib import Path
from typing import NamedTuple

import sopeval

RULES = """\
---
language: 2
---
## Rules
- Before `refund`, call `get_order` with the same `order_id`.
- Call `refund` only if `get_order.status` is `paid`.
- Call `refund` at most once for each `order_id`.
- After `refund`, call `notify`.
- Never call `wipe`.
"""
BEFORE, ONLY_IF, AT_MOST, AFTER, NEVER = (line[2:] for line in RULES.splitlines()[4:])


class Use(NamedTuple):
    name: str
    arguments: object = {}
    result: object = {}
    """None where no result came."""
    failed: bool = False
    id: str = "c"

    @property
    def text(self):
        return self.result if isinstance(self.result, str) else json.dumps(self.result)

    @property
    def shown(self):
        """The result in a format that has no flag for a failure."""
        return "Error: it failed" if self.failed else self.text

    @property
    def written(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)

    @property
    def function(self):
        return {"name": self.name, "arguments": self.written}


def answered(turn):
    return [use for use in turn if use.result is not None]


def chat(turns):
    messages = [{"role": "user", "content": "Hello"}]
    for turn in turns:
        calls = [{"id": use.id, "type": "function", "function": use.function} for use in turn]
        messages.append({"role": "assistant", "content": None, "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": use.id, "content": use.shown} for use in answered(turn)]
    return messages


def legacy(turns):
    messages = [{"role": "user", "content": "Hello"}]
    for turn in turns:
        messages += [{"role": "assistant", "content": None, "function_call": use.function} for use in turn]
        messages += [{"role": "function", "name": use.name, "content": use.shown} for use in answered(turn)]
    return messages


def responses(turns):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    for turn in turns:
        items.append({"type": "reasoning", "id": "r", "summary": []})
        items += [{"type": "function_call", "id": "fc", "call_id": use.id, **use.function} for use in turn]
        items += [
            {"type": "function_call_output", "call_id": u.id, "output": u.shown} for u in answered(turn)
        ]
    return items


def anthropic(turns):
    messages = [{"role": "user", "content": "Hello"}]
    for turn in turns:
        uses = [{"type": "tool_use", "id": use.id, "name": use.name, "input": use.arguments} for use in turn]
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "is_error": use.failed}
            | {"content": [{"type": "text", "text": use.text}]}
            for use in answered(turn)
        ]
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, *uses]})
        messages.append({"role": "user", "content": results})
    return messages


def attributes(values):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    return [{"key": key, "value": {"stringValue": text}} for key, text in texts.items()]


def span(trace, start, end, values, **more):
    times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(end)}
    one = {"traceId": f"{trace:032x}", "spanId": f"{start:016x}", "attributes": attributes(values)}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [one | times | more]}]}]}


def tool_spans(trace, turns, content=True):
    """Spans with no messages. One reply's calls run one after another."""
    for number, turn in enumerate(turns, 1):
        yield span(trace, 100 * number, 100 * number + 1, {"gen_ai.operation.name": "chat"})
        for place, use in enumerate(turn, 1):
            values = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": use.name}
            if content:
                values |= {"gen_ai.tool.call.arguments": use.written, "gen_ai.tool.call.result": use.text}
            start, status = 100 * number + 10 * place, {"code": 2 if use.failed or use.result is None else 0}
            yield span(trace, start, start + 5, values | {"gen_ai.tool.call.id": use.id}, status=status)


def message_spans(trace, turns, window=None):
    """Inference spans, each with all of the history or its last `window` messages."""
    history = [{"role": "user", "parts": [{"type": "text", "content": "Hello"}]}]
    for number, turn in enumerate([*turns, []], 1):
        parts = [{"type": "tool_call", "id": u.id, "name": u.name, "arguments": u.arguments} for u in turn]
        reply = {"role": "assistant", "parts": parts or [{"type": "text", "content": "Done."}]}
        values = {"gen_ai.input.messages": history[-(window or 0) :], "gen_ai.output.messages": [reply]}
        yield span(trace, 100 * number, 100 * number + 1, values | {"gen_ai.operation.name": "chat"})
        results = [{"type": "tool_call_response", "id": u.id, "response": u.shown} for u in answered(turn)]
        history += [reply, {"role": "tool", "parts": results}]


def event_spans(trace, turns):
    """Inference spans with an event for each message, as in the conventions up to 1.36."""
    for number in range(len(turns) + 1):
        events = [
            (
                f"gen_ai.{m['role']}.message",
                m | {"id": m.get("tool_call_id", ""), "content": m["content"] or ""},
            )
            for m in chat(turns[:number])
        ]
        events += [("gen_ai.choice", {"message": m}) for m in chat(turns[number : number + 1])[1:2]]
        listed = [{"name": name, "attributes": attributes(values)} for name, values in events]
        yield span(
            trace, 100 * number + 1, 100 * number + 2, {"gen_ai.operation.name": "chat"}, events=listed
        )


def jsonl(entries, name="log.jsonl"):
    Path(name).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return name


def sop_file(text=RULES):
    Path("own.sop.md").write_text(text if text.startswith("---") else f"---\nlanguage: 2\n---\n{text}")
    return "own.sop.md"


def checked(entries, sop=RULES, **flags):
    return sopeval.check(jsonl(entries), sop_file(sop), **flags).conversations


def verdict(each):
    return each.compliant, [(finding.rule, finding.call) for finding in each.violations]

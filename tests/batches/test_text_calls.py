"""Tool calls written as text, in each family's style."""

import pytest

from sopeval.core.records import Usage
from sopeval.core.tools import ToolSpec
from sopeval.models.replies import read_reply
from sopeval.models.text_calls import without_channels

PROPERTIES = {"id": {"type": "string"}, "n": {"type": "integer"}, "ok": {"type": "boolean"}}
TOOLS = [ToolSpec(name="f", description="A tool.", parameters={"type": "object", "properties": PROPERTIES})]
JSON = '{"id": "12", "n": 12, "ok": true}'
QWEN = "<function=f>\n<parameter=id>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n<parameter=ok>\nTrue\n</parameter>\n</function>"  # noqa: E501
PYTHON = "f(id='12', n=12, ok=True)"
GEMMA = '<|tool_call>call:f{id:<|"|>12<|"|>,n:12,ok:true}<tool_call|>'


def read(text):
    return read_reply({"content": text}, Usage(), text_calls="recover", tools=TOOLS)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"<tool_call>\n{QWEN}\n</tool_call>\n<tool_call>\n{QWEN}\n</tool_call>", 2),
        (QWEN, 1),
        (f"<function=f>{JSON}</function>", 1),
        (f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {JSON}}}<|eom_id|>', 1),
        (f'{{"name": "f", "parameters": {JSON}}}; {{"name": "f", "parameters": {JSON}}}', 2),
        (f'```json\n[{{"name": "f", "arguments": {JSON}}}]\n```', 1),
        (f"[{PYTHON}, {PYTHON}]", 2),
        (f"<|python_start|>[{PYTHON}]<|python_end|>", 1),
        (f"```tool_code\nprint(default_api.{PYTHON})\n```", 1),
        (GEMMA * 2, 2),
        ("<start_function_call>call:f{id:<escape>12<escape>,n:12,ok:true}<end_function_call>", 1),
        (f"<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{JSON}<|call|>", 1),
        (f"<|channel|>analysis<|message|>Hm.<|end|><|channel|>commentary to=functions.f json{JSON}", 1),
    ],
)
def test_each_style_gives_its_calls_typed_by_the_schema(text, count):
    reply = read(f"Let me look.\n{text}")
    assert [(c.name, c.arguments) for c in reply.calls] == [("f", {"id": "12", "n": 12, "ok": True})] * count
    assert reply.text == "Let me look."


def test_gemmas_quoted_text_is_left_alone():
    (call,) = read('<|tool_call>call:f{id:<|"|>a, b: "{c}"<|"|>,n:[{x:1}]}<tool_call|>').calls
    assert call.arguments == {"id": 'a, b: "{c}"', "n": [{"x": 1}]}


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "parameters": {}}',
        '{"name": "f", "decision": "approve"}',
        'I sent {"name": "f", "parameters": {}}, so <final_answer>yes</final_answer>',
        '<think>{"name": "f", "parameters": {}}</think>Done.',
        "I called f(n=1) and [g(n=2)]",
    ],
)
def test_prose_and_answers_are_no_calls(text):
    reply = read(text)
    assert (reply.text, reply.calls, reply.anomalies) == (text, [], [])


@pytest.mark.parametrize("text", ["[f(1)]", "<|python_tag|>f(n=open('x'))", "<|tool_call>call:f{n:"])
def test_a_broken_call_is_a_call_without_arguments(text):
    assert [call.arguments for call in read(text).calls] == [None]


def test_a_local_models_channels_are_no_part_of_its_answer():
    harmony = "<|channel|>analysis<|message|>No?<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    assert without_channels(harmony) == without_channels("<|channel>thought\nNo?<channel|>Yes") == "Yes"

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sopeval.core.answers import is_correct, read_answer
from sopeval.core.task_message import read_task, write_task
from sopeval.core.values import values_equal


def scores(message, **expected):
    return is_correct(read_answer(message, list(expected)), expected)


@pytest.mark.parametrize(
    "message",
    [
        "<final_answer>not approved</final_answer>",
        "Done.\n<FINAL_ANSWER>\n**Not_Approved**.\n</FINAL_ANSWER>",
        '<final_answer>{"status": "not approved", "reason": "approved by nobody"}</final_answer>',
        '<final_answer>```json\n{"Status": "not-approved"}\n```</final_answer>',
        "<final_output>\n{\n    'status': not approved,\n}\n</final_output>",
        "<final_decision>decision: not approved</final_decision>",
        "<status>not approved</status>",
        "<final_output><status>not approved</status></final_output>",
        "<thinking>hm</thinking><final_decision>not approved</final_decision>",
        '<final_output>{"id": "R1", "score": 3}</final_output><final_decision>not approved</final_decision>',
        '<final_answer>{"status": "not approved", "answer": "See above."}</final_answer>',
        "<score>15</score><final_decision>not approved</final_decision>",
        "<think><final_answer>approved</final_answer></think><final_answer>not approved</final_answer>",
        "I will use <final_answer>...</final_answer>. <final_answer>not approved</final_answer>",
        "I use a <final_answer> tag: <final_answer>not approved</final_answer><status>Not Approved</status>",
    ],
)
def test_a_fair_answer_is_read(message):
    assert scores(message, status="not approved")
    assert not scores(message, status="approved")


@pytest.mark.parametrize(
    "message",
    [
        "<final_answer>a</final_answer>",
        "<final_answer>do not approve</final_answer>",
        "<final_answer>approve escalate</final_answer>",
        "<final_answer>status: approve, escalate</final_answer>",
        "<final_answer>status: approve\nor escalate</final_answer>",
        "<final_answer>Not this, decision: approve</final_answer>",
        "<final_answer>escalate</final_answer><final_answer>approve</final_answer>",
        "<final_answer>approve</final_answer><status>escalate</status>",
        '<final_answer>{"status": "escalate", "status": "approve"}</final_answer>',
        '<final_answer>{"status": ["approve", "escalate"]}</final_answer>',
        '<final_answer>{"status": "escalate", "answer": "approve"}</final_answer>',
        "<think><final_answer>approve</final_answer>",
        "<final_answer>approve",
        "approve",
    ],
)
def test_a_vague_double_or_untagged_answer_is_wrong(message):
    assert not scores(message, status="approve")


def test_every_field_must_match():
    expected = {"seller_intent": "pricing", "action": "update price"}
    assert scores("<seller intent>pricing</seller intent><action>update price</action>", **expected)
    assert not scores("<seller intent>pricing</seller intent><action>no action</action>", **expected)
    assert read_answer("<action>update price</action>", list(expected)) is None
    assert read_answer("<final_decision>update price</final_decision>", list(expected)) is None


def test_a_lone_field_may_itself_be_an_object():
    assert scores('<final_answer>{"kg": 3}</final_answer>', parcel='{"kg": 3}')


def test_a_blank_label_needs_an_explicit_null():
    assert scores(
        "<final_response>{'ready': None, 'result': success,}</final_response>", ready=None, result="success"
    )
    assert not scores("<final_answer></final_answer>", ready=None)
    assert not scores("<final_answer>unknown</final_answer>", ready=None)


@pytest.mark.parametrize(
    ("a", "b", "equal"),
    [
        ("4.0", 4, True),
        ("TRUE", True, True),
        ("yes", True, True),
        ("['a', 'B']", ["A", "b"], True),
        ("-5", "5", False),
        ("02101", 2101, False),
        ("A-", "A", False),
        (1, True, False),
        ("NA", None, False),
        ("", None, False),
        ("Account Closure", "Permanent Account Closure", False),
    ],
)
def test_whole_values(a, b, equal):
    assert values_equal(a, b) is equal


labels = st.from_regex(r"[a-z]{4,8}( [a-z]{1,8}){0,2}", fullmatch=True)


@given(labels, labels)
def test_a_label_matches_itself_and_nothing_that_contains_it(label, other):
    assert scores(f"<final_answer>{json.dumps({'x': label.upper()})}</final_answer>", x=label)
    assert not scores(f"<final_answer>{label} {other}</final_answer>", x=label)
    assert not scores(f"<final_answer>{label}</final_answer>", x=f"{other} {label}")


pieces = [
    "<final_answer>",
    "</final_answer>",
    "<x>",
    "</x>",
    "{",
    "}",
    '"x"',
    ":",
    ",",
    "[",
    "]",
    "\n",
    "1e999",
]


@given(st.lists(st.sampled_from(pieces) | st.text(max_size=4)).map("".join))
def test_any_message_gives_a_whole_answer_or_none(message):
    answer = read_answer(message, ["x"])
    assert answer is None or list(answer) == ["x"]


@given(st.dictionaries(st.from_regex(r"[a-z_]{1,8}", fullmatch=True), st.text()))
def test_any_inputs_survive_the_task_message(inputs):
    assert read_task(write_task(inputs) + "\n\nStart.") == (inputs, "Start.")

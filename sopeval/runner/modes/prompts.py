"""Every instruction that a mode gives. What modes share is written once, so only the delivery differs."""

from collections.abc import Sequence

from sopeval.core.records import LOAD_SKILL, REPORT_STEP, RUN_SOP, SUBMIT_ANSWER
from sopeval.core.tools import ToolSpec
from sopeval.runner.step_server.specs import HOW_RULES_COUNT
from sopeval.sop.model import Sop

CONDUCT = (
    "Do the steps in order, one at a time. Call every tool that a step requires, and never guess a result. "
    "Do not answer until the SOP is complete or tells you to finish."
)
FETCH_STEPS = (
    f"The SOP comes one step at a time, so call {RUN_SOP} first. After each step, call {RUN_SOP} again with "
    "that step's number as current_step and its expected output, as a JSON object, as step_output. If a Next "
    'line sends you to a later step, report each step before it with step_output "skipped".'
)
_FETCH_SCOPED_STEPS = (
    f"The SOP comes one step at a time, so call {RUN_SOP} first. A tool's result may bring the next step "
    f"with it. If not, call {RUN_SOP} with open_step as current_step and its expected output, as a JSON "
    "object, as step_output."
)
STEPS_AS_MESSAGES = (
    "The SOP comes one step per message. When a step is done or does not apply, reply without a tool call, "
    "and the next step follows."
)
# It shows no real heading: a small model copies that one, and writes no more.
WRITE_THE_PLAN = (
    "Write the whole plan for this task, from the SOP's first step to its last. Start each step with `###`, "
    "its number and its title. In each, name the tools to call, and give every rule and threshold that the "
    "executor needs, for the answer too."
)
# A line after the task says what to do. Small models miss an order that is only in the system prompt, and
# take one that only says how to start as the whole job.
CARRY_OUT = f"Carry out the whole SOP, from step 1 to its end, and then call {SUBMIT_ANSWER}."
CARRY_OUT_TASK = f"Carry out this task by its procedure, and then call {SUBMIT_ANSWER}."
SKILL_ROLE = (
    "You carry out a task, using the tools provided. Skills hold the procedures for kinds of task. When a "
    f"skill's description fits the task, call {LOAD_SKILL} with its name and follow its instructions. "
    f"When you have finished, call {SUBMIT_ANSWER} with the answer."
)
CARRY_OUT_STEP = f"Carry out this step. Then call {REPORT_STEP}, or {SUBMIT_ANSWER} if the SOP ends here."


def start_with_run_sop(sop: Sop) -> str:
    return f'{CARRY_OUT} Start by calling {RUN_SOP} with sop_name "{sop.name}" and current_step 0.'


def role(sop: Sop) -> str:
    return (
        f'You carry out a task by following the SOP named "{sop.name}" (a standard operating procedure), '
        f"using the tools provided. When the SOP is finished, call {SUBMIT_ANSWER} with the answer."
    )


def scoped_role(sop: Sop) -> str:
    return (
        f'You carry out the SOP named "{sop.name}", one step at a time. Do only the step that you are given.'
    )


def fresh_role(sop: Sop) -> str:
    return (
        f"{scoped_role(sop)} Later steps see nothing of this one but its report. Go by the step's Next "
        "lines, if it has any, to name the next step or to finish."
    )


def call_now(tools: Sequence[str]) -> str:
    return f"Call {', then '.join(tools)} now."


def call_when_done(tool: str) -> str:
    return f"Call any tool that this step needs. When it is done, call {tool}."


def call_unless_more(tool: str) -> str:
    return f"If this step needs no more calls, call {tool} now."


def planner_role(sop: Sop) -> str:
    return (
        f'You plan a task by the SOP named "{sop.name}" (a standard operating procedure). An executor will '
        "carry out your plan one step at a time. It has the task and the tools, but never sees the SOP."
    )


def tool_list(specs: Sequence[ToolSpec]) -> str:
    return "\n".join(["Available tools:", *(spec.summary for spec in specs)])


def server_instructions(*, scoped: bool, has_rules: bool) -> str:
    """Return the instructions for agents of `sopeval serve`, which get no system prompt from us."""
    fetching = _FETCH_SCOPED_STEPS if scoped else FETCH_STEPS
    return (
        f"{fetching} Pass the run_id of the first reply in every later call. {CONDUCT} "
        f"If the SOP has an answer, end by calling {SUBMIT_ANSWER}."
    ) + (f" {HOW_RULES_COUNT}" if has_rules else "")

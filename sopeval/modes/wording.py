"""Every instruction that a mode gives. What modes share is written once, so only the delivery differs."""

from sopeval.records import RUN_SOP, SUBMIT_ANSWER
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
# A line after the task says how to start. Small models miss an order that is only in the system prompt.
START_AT_STEP_1 = "Start with step 1 of the SOP."


def start_with_run_sop(sop: Sop) -> str:
    return f'Start by calling {RUN_SOP} with sop_name "{sop.name}" and current_step 0.'


def role(sop: Sop) -> str:
    return (
        f'You carry out a task by following the SOP named "{sop.name}" (a standard operating procedure), '
        f"using the tools provided. When the SOP is finished, call {SUBMIT_ANSWER} with the answer."
    )

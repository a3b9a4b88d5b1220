"""Every instruction that a mode gives. What modes share is written once, so that only the delivery differs."""

from sopeval.records import RUN_SOP, SUBMIT_ANSWER
from sopeval.sop.model import Sop


def role(sop: Sop) -> str:
    return (
        f'You carry out a task by following the SOP named "{sop.name}" (a standard operating procedure), '
        f"using the tools provided. When the SOP is finished, call {SUBMIT_ANSWER} with the answer."
    )


def fetch_steps(sop: Sop) -> str:
    return (
        f'The SOP comes one step at a time. First call {RUN_SOP} with sop_name "{sop.name}" and current_step 0 '
        f"to get step 1. Do the step. Then call {RUN_SOP} with that step's number as current_step and its "
        "expected output, as a JSON object, as step_output, to get the next step. If a Next line sends you to "
        'a later step, report each step before it with step_output "skipped".'
    )


CONDUCT = (
    "Do the steps in order, one at a time. Call every tool that a step requires, and never guess a result. "
    "Do not answer until the SOP is complete or tells you to finish."
)

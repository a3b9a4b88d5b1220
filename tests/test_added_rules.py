"""Tasks that a rule decides which the original SOP lacks are marked, from the domain to the bridge table."""

import json
import shutil
from datetime import datetime

import pytest

from sopeval.domain.loader import builtin_domains, load_domains
from sopeval.domain.tasks import Selection, load_tasks
from tests.support.runs import trials


def generated(name, limit):
    return load_tasks(load_domains([name])[0], Selection(source="generated", limit=limit)).tasks


@pytest.mark.parametrize("name", builtin_domains())
def test_every_built_in_task_is_marked_or_unmarked(name):
    assert None not in [task.added_rules for task in generated(name, 12)]


def test_a_license_is_marked_only_where_the_original_leads_to_approval():
    marked = [
        t for t in generated("know_your_business", 200) if "license_window_runs_both_ways" in t.added_rules
    ]
    assert marked
    for task in marked:
        expiry, entry = (
            datetime.fromisoformat(task.row[n]) for n in ("license_expiry_date", "date_of_entry")
        )
        assert (expiry - entry).days > 42 and task.expected == {"escalation_status": "escalate"}


def test_the_marks_reach_the_record_and_the_audit(cli):
    flags = "--domain warehouse_package_inspection --tasks generated --limit 6"
    cli(f"run --model reference --mode prompt {flags} --out run")
    resolved = {t["task_id"] for t in trials() if t["expected"]["resolution_status"] == "Resolved"}
    assert resolved
    for trial in trials():
        assert trial["added_rules"] == (["no_problem_is_resolved"] if trial["task_id"] in resolved else [])
    (audit,) = json.loads(cli(f"audit {flags} --format json").out)
    assert set(audit["added_rules"]["no_problem_is_resolved"]) == resolved
    assert f"{len(resolved)} tasks rest on a rule that sop.txt lacks" in cli(f"audit {flags}").out


def test_a_domain_that_does_not_say_has_no_marks_and_a_failing_rule_is_named(cli, tmp_path):
    folder = shutil.copytree(builtin_domains()["order_fulfillment"], tmp_path / "order_fulfillment")
    (folder / "rules.py").unlink()
    assert generated(str(folder), 1)[0].added_rules is None
    (folder / "rules.py").write_text(
        "from sopeval import Rules\nrules = Rules()\n@rules.added\ndef mine(facts): return facts['nothing']\n"
    )
    result = cli("audit --tasks generated --limit 1 --domain", str(folder))
    assert result.status and "the rule mine failed with KeyError" in " ".join(result.err.split())

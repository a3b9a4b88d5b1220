"""Each table, against figures worked out apart from the code."""

import itertools

import pytest
from scipy import stats

from tests.analysis.support import assert_has, paired, rows, worked_example
from tests.support.runs import trial, write_trials

MIXED = [
    trial(1, called=["run_sop", "a", "b", "submit_answer"]),
    trial(2, called="ab"),
    trial(3, called="aa"),
    trial(4, called="z"),
    trial(5, correct=False, called="ab"),
    trial(6, status="error", correct=False),
    trial(1, domain="e", expected="", called=""),
]


def test_summary_separates_raw_from_grounded():
    (row,) = rows(MIXED, "summary")
    assert_has(row, trials=6, errors=1, raw_tsr=5 / 6, grounded_tsr=4 / 6, adherence=5 / 6)
    assert_has(row, ungrounded_rate=1 / 6, ungrounded_share=1 / 5, acc_given_adherent=4 / 5)
    assert_has(row, path_consistency=(3 / 4 + 1) / 2, distinct_paths=(2 + 1) / 2, strict_adherence=None)
    low, high = stats.binomtest(4, 5).proportion_ci(method="wilson")
    assert_has(row, acc_given_adherent_low=low, acc_given_adherent_high=high)


def test_cells_follow_the_threshold_and_have_wilson_intervals():
    assert [row["grounded_tsr"] for row in rows(MIXED, "cells", threshold=1)] == [0.4, 1.0]
    bounds = [(r["raw_tsr_low"], r["raw_tsr_high"]) for r in rows(worked_example(), "cells")[1::2]]
    assert sum(bounds, ()) == pytest.approx((0.4220, 0.7149, 0.6893, 0.8500, 0.7438, 0.9654), abs=1e-4)


def test_repeats_do_not_narrow_an_interval():
    once = paired((20, 12, 3, 5))
    thrice = [record | {"repeat": repeat} for record in once for repeat in range(3)]
    assert_has(rows(thrice, "summary")[1], trials=120, raw_tsr_low=0.4220, raw_tsr_high=0.7149)
    assert_has(rows(thrice, "lift")[0], pairs=40, ci_low=0.0331, ci_high=0.3955, p_value=0.0352)


def test_lift_matches_the_worked_example():
    columns = ["pairs", "baseline_tsr", "lift", "ci_low", "ci_high", "p_value", "p_holm"]
    expected = {
        "A": [40, 0.575, 0.225, 0.0331, 0.3955, 0.0352, 0.1055],
        "B": [100, 0.78, -0.04, -0.1107, 0.0323, 0.3877, 0.7754],
        "C": [30, 0.9, 0, -0.0866, 0.0866, 1, 1],
        "ALL": [170, 128 / 170, 0.0294, -0.0321, 0.0903, 0.4421, 0.4421],
        "MEAN": [170, 0.7517, 0.0617, -0.0055, 0.1265],
    }
    found = rows(worked_example(), "lift")
    assert [row["domain"] for row in found] == list(expected)
    for row, values in zip(found, expected.values(), strict=True):
        assert_has(row, **dict(zip(columns, values, strict=False)))


def test_pooled_lifts_are_one_family_over_models():
    records = paired((0, 8, 0, 0)) + paired((0, 6, 0, 0), model="n")
    pooled = [row for row in rows(records, "lift") if row["domain"] == "ALL"]
    assert [row["p_holm"] for row in pooled] == pytest.approx([2 * 2 / 2**8, 2 / 2**6])


def test_lift_uses_complete_pairs_and_bounds_the_rest():
    records = [trial(1, correct=False), trial(1), trial(1, "mcp"), trial(2, correct=False)]
    records += [trial(3, correct=False), trial(3, "mcp", status="error"), trial(9, "mcp", domain="other")]
    row, pooled, _ = rows(records, "lift")
    assert_has(row, pairs=1, baseline_tsr=1, lift=0, mode_errors=1, baseline_errors=0, unpaired=2)
    assert_has(pooled, lift_min=0, lift_max=2 / 3)


def test_tasks_of_one_id_in_two_domains_are_not_paired():
    records = [trial(1, domain="x"), trial(1, "mcp", domain="y")]
    assert [(row["pairs"], row["lift"]) for row in rows(records, "lift")] == [(0, None)] * 2


def test_unequal_repeats_count_in_the_lift_but_not_in_its_test():
    """One lucky trial against five: every task gains a little, though the modes are alike."""
    records = [trial(task, "mcp") for task in range(10)]
    records += [trial(task, correct=repeat < 4, repeat=repeat) for task in range(10) for repeat in range(5)]
    assert_has(rows(records, "lift")[0], pairs=10, baseline_tsr=0.8, lift=0.2, p_value=1)


def test_unknown_expected_tools_make_grounded_figures_unknown():
    records = paired((1, 1, 0, 0)) + paired((3, 0, 0, 0), domain="u", expected_tools=None)
    assert_has(
        rows(records, "summary")[0], raw_tsr=1, grounded_tsr=None, adherence=None, ungrounded_rate=None
    )
    assert [(row["pairs"], row["lift"]) for row in rows(records, "lift")] == [
        (2, 0.5),
        (0, None),
        *[(2, 0.5)] * 2,
    ]


def test_a_domain_named_like_a_pooled_row_keeps_its_own():
    found = rows(paired((0, 2, 0, 0), domain="ALL") + paired((2, 0, 0, 0)), "lift")
    assert {row["domain"]: row["lift"] for row in found} == {
        "ALL (domain)": 1,
        "d": 0,
        "ALL": 0.5,
        "MEAN": 0.5,
    }


def test_pooling_sets_three_summaries_side_by_side():
    (row,) = rows(worked_example(), "pooling")
    assert_has(row, domains=3, better=1, worse=1, pooled=0.0294, domain_mean=0.0617, domain_mean_low=-0.0055)
    assert_has(row, new_domains_low=-0.2932, new_domains_high=0.4165)


def test_thresholds_rescore_the_same_trials():
    records = [trial(1, called="a", expected="abc"), trial(1, "mcp", called="ab", expected="abc")]
    assert [row["lift"] for row in rows(records, "thresholds")] == [0, 0, 1, 0, 0]
    chosen = rows(records, "thresholds", thresholds=(0.7, 2 / 3, 1 / 3))
    assert [(row["threshold"], row["lift"]) for row in chosen] == [(1 / 3, 0), (2 / 3, 1), (0.7, 0)]


def shortcuts():
    """prompt is always right, and skips the tools in six tasks of ten. mcp never skips, and errs in two."""
    records = [trial(task, called="ab" * (task < 4)) for task in range(10)]
    return records + [trial(task, "mcp", correct=task < 8) for task in range(10)]


def test_accuracy_and_adherence_test_each_measure():
    raw, grounded, ungrounded = rows(shortcuts(), "accuracy")
    assert_has(raw, measure="raw", baseline_rate=1, mode_rate=0.8, lift=-0.2, p_value=0.5)
    assert_has(grounded, baseline_rate=0.4, lift=0.4, p_value=0.125, domain_mean=0.4)
    assert_has(ungrounded, lift=-0.6, p_holm=2 / 2**6)
    adherence, strict = rows(shortcuts(), "adherence")
    assert_has(adherence, baseline_rate=0.4, mode_rate=1, p_value=2 / 2**6)
    assert_has(strict, pairs=0, lift=None)


def test_decomposition_splits_the_lift():
    mcp, prompt = rows(shortcuts(), "decomposition")
    assert_has(prompt, adherence=0.4, acc_given_adherent=1, grounded_tsr=0.4, lift_from_adherence=None)
    assert_has(mcp, adherence=1, acc_given_adherent=0.8, lift_from_adherence=0.54, lift_from_accuracy=-0.14)


def test_failure_modes_and_the_ungrounded_share():
    (row,) = rows(
        [*MIXED, trial(7, correct=False, called=""), trial(8, correct=False, called="z")], "failures"
    )
    assert_has(row, grounded_tsr=4 / 8, ungrounded_rate=1 / 8, adherent_wrong=1 / 8, not_adherent_wrong=2 / 8)
    assert_has(row, no_tool_called=2 / 8)
    assert_has(rows(MIXED, "ungrounded")[0], correct=4, ungrounded_rate=1 / 5, ungrounded_share=1 / 4)


def test_the_bridge_climbs_one_mode_at_a_time():
    right = {"plain": 2, "plain-tools": 3, "prompt": 9, "mcp": 8, "chunked": 0}
    records = [trial(task, mode, task < count) for mode, count in right.items() for task in range(10)]
    found = [(r["baseline"], r["mode"], round(r["lift"], 6)) for r in rows(records, "bridge")[::2]]
    assert found == [("plain", "plain-tools", 0.1), ("plain-tools", "prompt", 0.6), ("prompt", "mcp", -0.1)]


def test_the_bridge_shows_no_split_where_no_task_is_known_to_be_marked(cli):
    path = write_trials([trial(1, mode) for mode in ("plain", "prompt")])
    assert "marked" not in cli("report", path, "--table", "bridge").out


def test_the_bridge_separates_added_information_from_rewording():
    marks = [["cut_off"]] * 4 + [[]] * 5 + [None]
    records = [trial(task, "plain", task >= 5) for task in range(10)]  # from before the marks
    records += [trial(task, "prompt", True, added_rules=marks[task]) for task in range(10)]
    raw, _ = rows(records, "bridge")
    assert_has(raw, pairs=10, lift=0.5, marked_pairs=4, marked_lift=1, unmarked_pairs=5, unmarked_lift=0.2)


def test_pass_k_is_not_a_power_of_the_rate():
    records = [trial(1, "mcp", repeat < 4, repeat=repeat) for repeat in range(5)]
    records += [trial(1, "prompt", repeat < 2, repeat=repeat) for repeat in range(5)]
    records += [trial(2, "mcp")]
    first, second, *_, fifth = (row for row in rows(records, "repeats") if row["mode"] == "mcp")
    assert_has(first, k=1, tasks=2, left_out=0, grounded_pass=0.9, lift=0.4)
    assert_has(second, k=2, tasks=1, left_out=1, raw_pass=0.6, grounded_pass=0.6, lift=0.6 - 0.1)
    assert_has(fifth, k=5, grounded_pass=0)


def on_paths(prompt, mcp, **more):
    sides = {"prompt": prompt, "mcp": mcp}
    return [
        trial(task, mode, called=["x", path], expected="x", **more)
        for mode, paths in sides.items()
        for task, path in enumerate(paths)
    ]


def test_paths_and_consistency_match_the_worked_example():
    records = on_paths("aaabbbcd", "aaaaaaab")
    mcp, prompt = rows(records, "paths")
    assert_has(prompt, adherent=8, path_consistency=0.375, tied=2, agreement=0.2143, commonest_path="x > a")
    assert_has(mcp, distinct_paths=2, path_consistency=0.875, tied=1, agreement=0.75)
    assert_has(
        rows(records, "consistency")[0], baseline_agreement=0.2143, mode_agreement=0.75, p_value=0.0625
    )


def test_consistency_over_domains_is_the_test_that_swaps_tasks():
    domains = {"x": ("aabca", "aaaab"), "y": ("abc", "bbb")}

    def gain(swaps):
        swaps, total = iter(swaps), 0
        for sides in domains.values():
            tasks = [pair[:: next(swaps)] for pair in zip(*sides, strict=True)]
            couples = list(itertools.combinations(tasks, 2))
            total += sum((s[1] == t[1]) - (s[0] == t[0]) for s, t in couples) / len(couples) / 2
        return total

    every = [abs(gain(swaps)) for swaps in itertools.product([1, -1], repeat=8)]
    row = rows([r for name, sides in domains.items() for r in on_paths(*sides, domain=name)], "consistency")[
        0
    ]
    assert_has(row, lift=every[0], p_value=sum(value > every[0] - 1e-9 for value in every) / 256)


def test_branching_is_not_noise_within_a_branch_or_a_task():
    records = [
        trial(task, mode, called=branch + "z" * (mode == "prompt") * repeat, expected=branch, repeat=repeat)
        for task, branch in enumerate("aaabbb")
        for mode in ("prompt", "mcp")
        for repeat in range(2)
    ]
    domain, branch, task = rows(records, "consistency")
    assert_has(domain, within="domain", baseline_agreement=0.2, mode_agreement=0.4)
    assert_has(branch, within="branch", baseline_agreement=0.5, mode_agreement=1)
    assert_has(task, within="task", pairs=6, baseline_agreement=0, mode_agreement=1, p_value=2 / 2**6)
    assert_has(rows(records, "cells")[0], path_consistency=0.5, branch_consistency=1)
    assert_has(rows(records, "paths")[1], branches=2, path_consistency=0.25, branch_consistency=0.5)


def spent(task, mode, dollars, **more):
    usage = {"input_tokens": 1000 * dollars, "output_tokens": 10}
    return trial(task, mode, cost_usd=dollars, usage=usage, latency_s=dollars, **more)


def test_cost_counts_failures_and_takes_ratios_on_shared_tasks():
    records = [spent(1, "prompt", 1), spent(2, "prompt", 3, correct=False), spent(1, "mcp", 2)]
    mcp, prompt = rows([*records, spent(2, "mcp", 50, status="error")], "cost")
    assert_has(prompt, input_tokens=2000, cost_usd=2, latency_s=2, cost_per_grounded=4, cost_usd_ratio=1)
    assert_has(prompt, cost_per_grounded_low=1, cost_per_grounded_high=None, error_cost_usd=0)
    assert_has(
        mcp, cost_usd=2, cost_usd_ratio=2, input_tokens_ratio=2, output_tokens_ratio=1, error_cost_usd=50
    )


def test_an_unknown_price_or_no_grounded_answer_is_null():
    mcp, prompt = rows([spent(1, "mcp", 1), trial(2, "mcp"), spent(1, "prompt", 1, correct=False)], "cost")
    assert_has(mcp, input_tokens=None, cost_usd=None, cost_per_grounded=None)
    assert_has(prompt, cost_usd=1, cost_per_grounded=None)


def test_latency_has_quantiles_and_a_paired_test():
    records = [spent(t, "prompt", t) for t in range(1, 8)] + [
        spent(t, "mcp", t * (t + 1)) for t in range(1, 8)
    ]
    mcp, prompt = rows(records, "latency")
    assert_has(prompt, median_s=4, p90_s=6.4, median_ratio=None)
    assert_has(mcp, median_s=20, median_ratio=5, p_value=2 / 2**7)


def test_limits_count_failed_calls_and_the_cap():
    def capped(task, longest, calls, **more):
        calls = [{"name": "a", "ok": ok} for ok in calls]
        return trial(task, called=calls, longest_reply_tokens=longest, max_tokens=200, oddities={}) | more

    (row,) = rows(
        [
            capped(1, 20, [True, False, True]),
            capped(2, 40, [True, True], oddities={"unparsed_tool_call": 2}),
            capped(3, 200, [], status="truncated", correct=False),
            capped(4, None, [], status="context_overflow", correct=False),
        ],
        "limits",
    )
    assert_has(row, tool_calls=5 / 4, tool_error_rate=1 / 5, unparsed_rate=1 / 4, truncated_rate=1 / 4)
    assert_has(row, stopped_rate=1 / 4, cap_use_median=0.2, cap_use_max=1)
    assert_has(rows([trial(1)], "limits")[0], tool_error_rate=None, unparsed_rate=None, cap_use_max=None)


def test_sop_benchs_metrics_and_its_lenient_matching():
    def answered(task, answer, truth="RESOLVED", ok=True, **more):
        record = trial(task, correct=answer == truth, called=[{"name": "a", "ok": ok}], **more)
        return record | {"expected": {"status": truth}, "answer": answer and {"status": answer}}

    records = [answered(1, "RESOLVED"), answered(2, "unresolved"), answered(3, "escalated", ok=False)]
    records += [answered(4, None, status="timeout"), answered(5, None, truth="N/A", status="max_turns")]
    for row in rows(records, "sop-bench"):
        assert_has(row, raw_tsr=1 / 5, lenient_tsr=3 / 5, completion_rate=4 / 5, conditional_tsr=1 / 4)
        assert_has(row, tool_accuracy=4 / 5)

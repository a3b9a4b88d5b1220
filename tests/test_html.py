"""The HTML report, in a real browser."""

import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.endpoint import call, faithful, say, script
from tests.support.runs import trial, trials, write_trials

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

HOSTILE = "</script><script>document.title='x'</script><img src=x onerror=alert(1)>&amp;#?=\"'"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser, cli):
    """Open a report with no network. The test fails if the page fetches anything, or reports any error."""
    context = browser.new_context(offline=True)
    page, problems = context.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", problems.append)
    page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or problems.append(request))

    def start(*arguments):
        result = cli("report --format html --out alone/report.html", *arguments)
        assert result.status == 0, result.err
        page.goto(Path("alone/report.html").resolve().as_uri())
        return page

    yield start
    context.close()
    assert problems == []


@pytest.fixture
def run(cli, endpoint):
    """Playwright keeps an event loop in this thread, so a run gets another."""

    def start(respond, *flags):
        with ThreadPoolExecutor() as pool:
            line = "run --domain dangerous_goods --out run --base-url"
            assert pool.submit(cli, line, endpoint(respond).url, *flags).result().status == 0

    return start


def column(page, heading):
    place = page.locator("#trials th").all_inner_texts().index(heading) + 1
    return page.locator(f"#trials td:nth-child({place})").all_inner_texts()


def found(page, count, total):
    expect(page.locator("#found")).to_have_text(f"{count} of {total} trials")


def test_a_reader_clicks_from_a_lift_to_the_step_where_two_modes_part(run, open_report):
    def guesses_unless_led(request):
        led = any(tool["function"]["name"] == "run_sop" for tool in request["tools"])
        guesses = not led and random.Random(request["messages"][1]["content"]).random() < 0.6
        return call("submit_answer", hazard_class="No idea") if guesses else faithful(request)

    run(guesses_unless_led, "--model", "m", "--limit", 6)
    guessed = sorted(record["task_id"] for record in trials() if not record["correct"])
    assert 1 < len(guessed) < 6
    page = open_report("run")
    expect(page.locator(".finding .headline")).to_be_visible()

    page.locator("#figure-lift svg a").click()
    found(page, 6, 12)
    assert column(page, "Change") == ["gained"] * len(guessed) + ["no change"] * (6 - len(guessed))
    page.get_by_label("Change").select_option("gained")
    found(page, len(guessed), 12)
    assert column(page, "Task") == guessed

    page.locator("#trials tbody tr").first.click()
    expect(page.locator("#trace h1")).to_have_text(f"Task {guessed[0]}")
    expect(page.locator(".names h2")).to_have_text(["mcp grounded", "prompt wrong"])
    step = page.locator(".step", has=page.get_by_role("heading", name="Step 2"))
    led, guessing = step.locator(".side").all()
    expect(led.locator(".why")).to_have_text(["as expected"] * 4)
    expect(guessing.locator(".why")).to_have_text(["never called"] * 4)
    assert led.bounding_box()["y"] == guessing.bounding_box()["y"]
    page.get_by_role("button", name="First fault: Step 2").click()
    expect(guessing).to_be_in_viewport()
    expect(led.locator(".instruction pre")).to_be_hidden()
    page.get_by_role("button", name="Unfold all").click()
    expect(led.locator(".instruction pre")).to_be_visible()

    page.get_by_role("link", name="Next").click()
    expect(page.locator("#trace h1")).to_have_text(f"Task {guessed[1]}")
    page.get_by_label("Beside").select_option("none")
    expect(page.locator(".names h2")).to_have_text(["mcp grounded"])
    page.get_by_role("link", name="Back to the list").click()
    expect(page.get_by_label("Change")).to_have_value("gained")


def test_cells_and_rows_lead_to_exactly_their_trials_across_pages_and_blocks(open_report):
    records = [
        trial(
            f"{n:03}",
            mode,
            correct=n % 2 == 0,
            called=[f"tool{n}"],
            expected=[f"tool{n - n % 4}"],
            domain=domain,
        )
        for n in range(120)
        for domain in "de"
        for mode in ("prompt", "mcp")
    ]
    page = open_report(write_trials([*records, trial("broke", status="error", error="HTTP 500")]))
    page.locator("#figure-heat_map svg a", has_text="m, e, mcp").click()
    found(page, 120, 481)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#trials")).to_contain_text("Page 2 of 3")
    assert column(page, "Task") == [f"{n:03}" for n in range(50, 100)]
    page.get_by_label("Outcome").select_option("ungrounded")
    found(page, 30, 481)
    page.get_by_label("Find").fill("TOOL118")
    page.keyboard.press("Enter")
    found(page, 1, 481)
    page.locator("#trials tbody a").click()
    expect(page.locator(".side").first.locator(".title")).to_have_text(["tool118", "tool116"])
    expect(page.locator(".heads")).to_contain_text("No transcript is stored")

    page.get_by_role("link", name="Tables").click()
    page.get_by_role("link", name="lift", exact=True).click()
    page.locator("#table-lift tbody tr", has_text="ALL").click()
    found(page, 240, 481)
    page.go_back()
    page.get_by_role("link", name="summary").click()
    page.locator("#table-summary tbody tr", has_text="prompt").click()
    found(page, 241, 481)
    page.get_by_label("Outcome").select_option("error")
    found(page, 1, 481)
    page.locator("#trials tbody a").click()
    expect(page.locator("#trace")).to_contain_text("HTTP 500")


def test_what_a_model_writes_or_is_called_stays_text_and_fits_a_phone(run, open_report):
    replies = (
        call("lookup", note=HOSTILE),
        say(HOSTILE + "x" * 300),
        call("submit_answer", hazard_class=HOSTILE),
    )
    run(script(*replies), "--model", "m", "--limit", 1)
    name = "<img src=x>&amp;#?=\"'</svg></script>"
    Path("run/run.json").unlink()
    write_trials([record | {"domain": name} for record in trials()], "run/trials.jsonl")
    write_trials([trial(name, mode, model=name) for mode in ("prompt", name)], "other.jsonl")
    page = open_report("run", "other.jsonl")
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator(".finding h2").first).to_have_text(name)
    page.locator("#figure-lift svg a").first.click()
    found(page, 1, 4)
    assert column(page, "Task") == [name]
    for address, view in [("overview",) * 2, ("tables",) * 2, ("trials",) * 2, ("trace?trial=2", "trace")]:
        page.evaluate("(address) => { location.hash = address }", address)
        expect(page.locator(f"#{view}")).to_be_visible()
        expect(page.locator(f"#{view}")).to_contain_text(name)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator(".side").filter(has_text=f"note: {HOSTILE}").count() == 2
    assert page.locator("img").count() == 0
    assert page.title() == "sopeval report"


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        ([], "no trials"),
        ([trial(1)], "Not drawn. This needs"),
        ([trial(1, mode, status="error") for mode in ("prompt", "mcp")], "No task has a scored trial"),
        ([trial(1, mode, expected_tools=None) for mode in ("prompt", "mcp")], "expected tools are known"),
        ([trial(1, mode, False, "") for mode in ("prompt", "mcp")], "neither prices nor token counts"),
    ],
)
def test_a_thin_run_gives_a_reason_in_place_of_a_figure(open_report, records, reason):
    page = open_report(write_trials(records))
    expect(page.locator("#overview")).to_contain_text(reason)
    page.get_by_role("link", name="Trials", exact=True).click()
    found(page, len(records), len(records))
    assert not re.search(r"\b(nan|NaN|None|null|undefined)\b", page.locator("main").text_content())


def test_a_task_is_set_beside_its_twin(run, open_report):
    run(
        script(say("<final_answer>Hazard Class A</final_answer>")),
        "--model",
        "m",
        "--twins",
        "--mode",
        "prompt",
        "--limit",
        "1",
    )
    task, twin = sorted(trials(), key=lambda record: record["task_id"])
    page = open_report("run")
    page.get_by_role("link", name="Trials", exact=True).click()
    expect(page.locator("#found")).to_have_text("1 of 1 trials")
    page.get_by_role("link", name=task["task_id"]).click()
    page.get_by_role("link", name="Beside its twin").click()
    expected = page.locator("#differences tr", has_text="Expected answer").locator("td")
    expect(expected).to_have_text(
        [f"hazard_class: {each['expected']['hazard_class']}" for each in (task, twin)]
    )
    expect(page.locator("#differences")).to_contain_text("_score")
    expect(page.locator(".names h2").last).to_contain_text("twin, prompt")

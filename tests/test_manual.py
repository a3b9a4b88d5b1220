"""The README, docs and reports agree with the product."""

import ast
import re
import shlex

import pytest

from sopeval.cli.main import make_parser
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("reports/*/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_every_command_in_the_manual_and_in_help_is_accepted():
    parser = make_parser()
    blocks = [
        block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    helps = [
        ast.get_docstring(ast.parse(path.read_text())) for path in ROOT.glob("sopeval/cli/commands/*.py")
    ]
    lines = re.findall(
        r"^ *sopeval ([^|>&\n]*)", "\n".join(blocks + helps).replace("\\\n", " "), re.MULTILINE
    )
    commands = [shlex.split(line.replace("$M", "--model m"), comments=True) for line in lines]
    assert len(commands) > 40
    for command in commands:
        parser.parse_args(command)


def test_the_published_tables_come_from_the_stored_scores(cli):
    folder = ROOT / "reports" / "order-fulfillment"
    rebuilt = cli("report --table summary --table lift --format markdown", folder / "trials.jsonl").out
    assert rebuilt == (folder / "tables.md").read_text()
    (headline,) = [line for line in (ROOT / "README.md").read_text().splitlines() if "| granite" in line]
    assert all(cell.strip() in rebuilt for cell in headline.split("|"))

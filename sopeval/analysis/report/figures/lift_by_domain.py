"""Forest plots of the lift in each domain: a panel for each model and mode."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from sopeval.analysis.report.figures import forest
from sopeval.analysis.report.figures.base import MUTED, NothingToDraw, distinct, label, models, panels
from sopeval.analysis.report.figures.registry import figure_kind
from sopeval.analysis.tables.base import DOMAIN_MEAN, POOLED, Table


@figure_kind(
    "lift_by_domain",
    table="lift",
    title="Where it gains",
    caption=f"The lift in each domain, and the mean of the domains. {forest.KEY}",
    order=30,
)
def draw_lift_by_domain(tables: Mapping[str, Table]) -> Figure:
    rows = [row for row in tables["lift"].rows if row["domain"] != POOLED]
    limits = forest.extent(rows)
    domains = sorted({row["domain"] for row in rows} - {DOMAIN_MEAN})
    if len(domains) == 1:
        raise NothingToDraw("There is one domain, so its lift is the pooled one.")
    heights = {domain: y for y, domain in enumerate([*domains, DOMAIN_MEAN])}
    comparisons = list(dict.fromkeys((row["model"], row["mode"]) for row in rows))
    modes = len(distinct(mode for _, mode in comparisons))
    across = 3 if modes % 3 == 0 else 4  # so that a row tends to hold one model
    names = models(rows)
    figure, grid = panels(len(comparisons), across, 0.75 + 0.17 * len(heights))
    for axes, (model, mode) in zip(grid, comparisons, strict=True):
        own = {heights[row["domain"]]: row for row in rows if (row["model"], row["mode"]) == (model, mode)}
        axes.axhline(len(domains) - 0.5, color=MUTED, linewidth=0.4)
        forest.plot(axes, own, limits, ticks=5)
        width = 68 // min(across, len(grid))
        axes.set_title(f"{label(names[model], width)}\n{label(mode, width)}", fontsize=7.5)
    grid[0].set_yticks(range(len(heights)), [*map(label, domains), "mean of domains"])
    grid[0].set_ylim(len(heights) - 0.4, -0.6)
    figure.supxlabel(f"lift over {label(rows[0]['baseline'])}, in points", fontsize=8, color=MUTED)
    return figure

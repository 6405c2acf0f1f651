"""Plots of how a network learned, and of recipes side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from histomsi.reports.plots import BLUE, GREY, PALETTE, new_plot, plot_text, svg_plot
from histomsi.stats.intervals import Estimate

SIZE = (4.2, 2.6)
MOST_POINTS = 500


@svg_plot
def loss_plot(losses: pd.Series) -> Figure:
    figure, axes = new_plot("Step", "Loss", SIZE)
    axes.plot(losses[:: -(-len(losses) // MOST_POINTS)], color=BLUE, alpha=0.25, linewidth=0.8)
    axes.plot(_smoothed(losses), color=BLUE, linewidth=2)
    axes.set_ylim(bottom=0)
    return figure


@svg_plot
def dependence_plot(log: pd.DataFrame, without_ablation: pd.DataFrame | None) -> Figure:
    figure, axes = new_plot("Step", "Squared distance correlation", SIZE)
    for column, colour in zip(log.columns.drop("loss"), PALETTE, strict=False):
        axes.plot(
            _smoothed(log[column]), color=colour, linewidth=1.8, label=plot_text(column.removeprefix("bias "), 14)
        )
        if without_ablation is not None:
            axes.plot(_smoothed(without_ablation[column]), color=colour, linewidth=1, linestyle="--")
    if without_ablation is not None:
        axes.plot([], color=GREY, linewidth=1, linestyle="--", label="no ablation")
    axes.axhline(0, color=GREY, linewidth=0.6)
    figure.legend(loc="outside right center")
    return figure


@svg_plot
def iteration_plot(log: pd.DataFrame, column: str, name: str, kept: Sequence[int]) -> Figure:
    figure, axes = new_plot("Iteration", name, (3.1, 2.4))
    for (_, own), best, colour in zip(log.groupby("member"), kept, PALETTE, strict=False):
        axes.plot(
            own["iteration"], own[column], color=colour, linewidth=1.5, marker="o", markersize=5, markevery=[best - 1]
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


@svg_plot
def recipes_plot(aurocs: Mapping[str, Estimate]) -> Figure:
    figure, axes = new_plot("AUROC, with its 95% interval", "", (6, 0.7 + 0.26 * len(aurocs)))
    values, lows, highs = np.array([[own.value, own.low, own.high] for own in aurocs.values()]).T
    axes.axvline(0.5, color=GREY, linewidth=0.8, linestyle=":")
    axes.hlines(range(len(aurocs)), lows, highs, color=BLUE, linewidth=1.5, alpha=0.5)
    axes.plot(values, range(len(aurocs)), "o", color=BLUE)
    axes.set_yticks(range(len(aurocs)), [plot_text(name) for name in aurocs])
    axes.set(ylim=(len(aurocs) - 0.4, -0.6), xlim=(None, 1))
    return figure


def _smoothed(values: pd.Series) -> pd.Series:
    return values.rolling(len(values) // 10 + 1, min_periods=1, center=True).mean()[:: -(-len(values) // MOST_POINTS)]

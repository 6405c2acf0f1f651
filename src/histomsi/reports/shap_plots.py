"""The four views of the clinical baseline's SHAP values, as in Figure 4 of xDEEP-MSI."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import dendrogram

from histomsi.reports.plots import BLUE, GREY, INK, ORANGE, new_plot, plot_text, svg_plot

REDUNDANT_BELOW = 0.5
MOST_DOTS = 600
_LOW_TO_HIGH = LinearSegmentedColormap.from_list("", [BLUE, ORANGE]).with_extremes(bad="#c5cad3")


@svg_plot
def ranking_plot(shap: np.ndarray, names: Sequence[str]) -> Figure:
    order = _ranked(shap)
    figure, axes = _rows("Mean |SHAP value|", [names[index] for index in order])
    axes.bar_label(
        axes.barh(range(len(order)), np.abs(shap).mean(axis=0)[order], 0.6), fmt="%.2f", padding=3, fontsize=8
    )
    axes.margins(x=0.15)
    return figure


@svg_plot
def beeswarm_plot(shap: np.ndarray, values: np.ndarray, names: Sequence[str], high: Sequence[str]) -> Figure:
    order, rng = _ranked(shap), np.random.default_rng(0)
    figure, axes = _rows("SHAP value", [f"{names[index]} ({high[index]})" for index in order])
    shown = rng.permutation(len(shap))[:MOST_DOTS]
    ranks = pd.DataFrame(values[shown]).rank(method="average")
    colours = ((ranks - ranks.min()) / (ranks.max() - ranks.min())).to_numpy()
    for row, index in enumerate(order):
        counts, edges = np.histogram(shap[shown, index], 40, (shap.min(), shap.max()))
        crowding = counts[np.digitize(shap[shown, index], edges[1:-1])] / counts.max()
        heights = row + 0.38 * crowding**0.5 * rng.uniform(-1, 1, len(shown))
        axes.scatter(shap[shown, index], heights, 7, _LOW_TO_HIGH(colours[:, index]), linewidths=0, rasterized=True)
    axes.axvline(0, color=GREY, linewidth=0.6, zorder=0)
    return figure


@svg_plot
def redundancy_plot(linkage: np.ndarray, names: Sequence[str]) -> Figure:
    tree = dendrogram(linkage, no_plot=True)
    figure, axes = _rows("Distance: 0 is redundant, 1 independent", [names[leaf] for leaf in tree["leaves"]])
    for places, distances in zip(tree["icoord"], tree["dcoord"], strict=True):
        axes.plot(distances, (np.array(places) - 5) / 10, color=ORANGE if max(distances) < REDUNDANT_BELOW else GREY)
    axes.axvline(REDUNDANT_BELOW, color=INK, linewidth=0.8, linestyle="--")
    axes.set_xlim(0, 1.03)
    return figure


@svg_plot
def force_plot(base: float, shap: np.ndarray, texts: Sequence[str]) -> Figure:
    order = _ranked(shap[None])
    figure, axes = _rows("Log odds, from the cohort’s (dotted) to the patient’s", [texts[index] for index in order])
    ends = base + np.cumsum(shap[order])
    bars = axes.barh(
        range(len(order)), shap[order], 0.6, ends - shap[order], color=np.where(shap[order] > 0, ORANGE, BLUE)
    )
    axes.bar_label(bars, [f"{value:+.2f}".replace("-", "−") for value in shap[order]], padding=3, fontsize=8)
    axes.axvline(base, color=GREY, linewidth=0.8, linestyle=":")
    axes.axvline(ends[-1], color=GREY, linewidth=0.8, zorder=0)
    axes.use_sticky_edges = False
    axes.margins(x=0.2)
    return figure


def _ranked(shap: np.ndarray) -> list[int]:
    return np.argsort(-np.abs(shap).mean(axis=0), kind="stable").tolist()


def _rows(xlabel: str, names: Sequence[str]) -> tuple[Figure, Axes]:
    figure, axes = new_plot(xlabel, "", (4.6, 0.9 + 0.3 * len(names)))
    axes.set_yticks(range(len(names)), [plot_text(name, 30) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    return figure, axes

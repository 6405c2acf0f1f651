"""Sorting cores into rows and columns, on a section that is tilted, sheared, stretched or set out in blocks.

Rows and columns are found as lines, with the gaps between them measured. Whether a wide gap is a lost line or
a gutter between blocks is left for the map to say.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

# In pitches, the usual distance from one line to the next.
CLOSEST_LINES = 0.62
MOST_OFFSET = 0.36
JITTER = 0.1
WARP_REACH = 4.0
WARP_SIZE = 0.3
WARP_SLOPE = 0.1
FIRST_SLOPES = (0, -0.1, 0.1, -0.2, 0.2)
# Costs are minus the logs of chances.
ADRIFT, ODD_GAP, LINE, SURE_MARGIN = 5.0, 4.0, 2.0, 6.0
GAP_SPREAD = 0.15
MOST_KNOTS = 150


@dataclass(frozen=True)
class Warp:
    """A smooth shift, as a sum of bumps and a slope."""

    axis: int
    knots: np.ndarray
    weights: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return _bumps(points, self.knots, self.axis) @ self.weights


@dataclass(frozen=True)
class Lattice:
    steps: np.ndarray  # in x and y: from one row to the next, and from one column to the next
    warps: tuple[Warp, Warp]
    lines: tuple[np.ndarray, np.ndarray]  # where the rows and the columns lie, in pitches, from the top and the left
    has_rival: bool  # whether the cores could about as well be joined into other lines

    @property
    def tilt(self) -> float:
        """Degrees between the image's edges and the rows or the columns, whichever is more."""
        (down_x, down_y), (right_x, right_y) = np.abs(self.steps)
        return float(np.degrees(max(np.arctan2(down_x, down_y), np.arctan2(right_y, right_x))))

    @property
    def stagger(self) -> float:
        """How far each line is shifted along the last, in pitches. At a half, the grid can be read in two ways."""
        return float(abs(self.steps[0] @ self.steps[1]) / (self.steps**2).sum(axis=1).min())

    def straightened(self, centres: np.ndarray) -> np.ndarray:
        points = centres @ np.linalg.inv(self.steps)
        return points - np.column_stack([warp(points) for warp in self.warps])

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each centre's row and column, and how far off it lies: over 1 is too far to be sure of."""
        found = [_nearest_line(*axis) for axis in zip(self.straightened(centres).T, self.lines, strict=True)]
        return np.column_stack([line for line, _ in found]), np.maximum(found[0][1], found[1][1])

    def centres(self, places: np.ndarray) -> np.ndarray:
        """The inverse of `straightened`."""
        points = places
        for _ in range(4):
            points = places + np.column_stack([warp(points) for warp in self.warps])
        return points @ self.steps


@dataclass(frozen=True)
class _LineFit:
    warp: Warp
    lines: np.ndarray
    members: np.ndarray  # each core's line, or -1 if it is adrift
    cost: float

    def rivals(self, best: "_LineFit") -> bool:
        """Whether it is nearly as likely, and splits a line of the best fit or joins two of them."""
        both = (self.members >= 0) & (best.members >= 0)
        pairs = np.unique(np.column_stack([self.members, best.members])[both], axis=0)
        return self.cost < best.cost + SURE_MARGIN and any(len(set(own)) < len(pairs) for own in pairs.T)


def fit_lattice(centres: np.ndarray, diameter: float) -> Lattice:
    steps = _steps(centres, diameter)
    points = centres @ np.linalg.inv(steps)
    rows, columns = ([*_line_fits(points, axis)] for axis in (0, 1))
    row_fit, column_fit = (min(fits, key=lambda fit: fit.cost) for fits in (rows, columns))
    has_rival = any(fit.rivals(best) for fits, best in ((rows, row_fit), (columns, column_fit)) for fit in fits)
    return Lattice(steps, (row_fit.warp, column_fit.warp), (row_fit.lines, column_fit.lines), has_rival)


def _steps(centres: np.ndarray, diameter: float) -> np.ndarray:
    """The commonest step to a nearest neighbour, and the commonest to the nearest one outside that line."""
    if len(centres) < 2:
        return np.array([[0, 1.5], [1.5, 0]]) * diameter
    _, near = KDTree(centres).query(centres, min(len(centres), 13))
    vectors = centres[near[:, 1:]] - centres[:, None]
    first = _commonest(vectors[:, 0], vectors.reshape(-1, 2))
    across = np.array([-first[1], first[0]])
    outside = np.abs(vectors @ across) > 0.6 * (first @ first)
    if outside.any():
        nearest_outside = vectors[np.arange(len(centres)), outside.argmax(axis=1)][outside.any(axis=1)]
        across = _commonest(nearest_outside, vectors.reshape(-1, 2))
        across = across - np.rint(across @ first / (first @ first)) * first
    right, down = sorted([first, across], key=lambda step: abs(step[1]) / np.hypot(*step))
    return np.array([down * np.copysign(1, down[1]), right * np.copysign(1, right[0])])


def _commonest(candidates: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    both_ways = np.concatenate([candidates, -candidates])
    reach = 0.2 * np.median(np.hypot(*candidates.T))
    step = candidates[np.argmax(KDTree(both_ways).query_ball_point(candidates, reach, return_length=True))]
    vectors = np.concatenate([vectors, -vectors])
    for _ in range(4):
        step = vectors[np.hypot(*(vectors - step).T) <= 1.5 * reach].mean(axis=0)
    return step


def _bumps(points: np.ndarray, knots: np.ndarray, axis: int) -> np.ndarray:
    bumps = WARP_SIZE * np.exp(-cdist(points, knots, "sqeuclidean") / WARP_REACH**2)
    return np.column_stack([bumps, WARP_SLOPE * (points - knots.mean(axis=0))[:, 1 - axis]])


def _line_fits(points: np.ndarray, axis: int) -> Iterator[_LineFit]:
    """Straighten the lines by what neighbours agree on, and then by whole lines, from several first guesses."""
    spacing = max(WARP_REACH * 0.6, np.sqrt(np.prod(np.ptp(points, axis=0) + 1) / MOST_KNOTS))
    cells = np.unique(np.rint(points / spacing), axis=0)
    knots = np.unique((cells[:, None] + np.mgrid[-1:2, -1:2].reshape(2, -1).T).reshape(-1, 2), axis=0) * spacing
    bumps, across = _bumps(points, knots, axis), points[:, axis]
    first, second = KDTree(points).query_pairs(3.3, output_type="ndarray").T

    def fitted(design: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        return np.linalg.solve(design.T @ design + JITTER**2 * np.eye(bumps.shape[1]), design.T @ shifts)

    for slope in FIRST_SLOPES:
        straight = across - slope * points[:, 1 - axis]
        for tolerance in (0.35, 0.3, 0.25):
            in_line = np.abs(straight[first] - straight[second]) < tolerance
            one, other = first[in_line], second[in_line]
            straight = across - bumps @ fitted((bumps[one] - bumps[other]) / 2, (across[one] - across[other]) / 2)
        for _ in range(3):
            line, offset = _nearest_line(straight, _crowded_places(straight))
            near = offset < 1.25
            members = (line[:, None] == np.unique(line[near]))[near]
            means = members.T / members.sum(axis=0)[:, None]
            weights = fitted(*(values - members @ (means @ values) for values in (bumps[near], across[near])))
            straight = across - bumps @ weights
        lines = _crowded_places(straight)
        line, offset = _nearest_line(straight, lines)
        cost = (
            np.minimum(((straight - lines[line]) / JITTER) ** 2 / 2, ADRIFT).sum()
            + np.minimum(((np.diff(lines) - 1) / GAP_SPREAD) ** 2 / 2, ODD_GAP).sum()
            + weights @ weights / 2
            + LINE * len(lines)
        )
        yield _LineFit(Warp(axis, knots, weights), lines, np.where(offset < 1, line, -1), float(cost))


def _crowded_places(values: np.ndarray) -> np.ndarray:
    crowding = np.exp(-(((values[:, None] - values) / 0.2) ** 2)).sum(axis=1)
    places: list[float] = []
    for value in values[np.argsort(-crowding, kind="stable")]:
        if all(abs(value - place) >= CLOSEST_LINES for place in places):
            middle = float(np.median(values[np.abs(values - value) < 0.3]))
            if all(abs(middle - place) >= CLOSEST_LINES for place in places):
                places.append(middle)
    return np.sort(places)


def _nearest_line(values: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distances = np.abs(values[:, None] - np.append(lines, np.inf))
    nearest, next_nearest = np.sort(distances, axis=1)[:, :2].T
    return distances.argmin(axis=1), nearest / (MOST_OFFSET * np.minimum(nearest + next_nearest, 1))

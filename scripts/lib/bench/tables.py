"""How samples are printed: each figure beside its ratio to the yardstick's in the same run."""

from collections.abc import Mapping, Sequence
from statistics import median, quantiles

from bench.timing import percentile

NAME_WIDTH = 34
Samples = Mapping[str, Sequence[float]]


def print_rates(title: str, columns: Mapping[str, Samples], yardstick: str, unit: str = "GB/s") -> None:
    """For each column, the median of each store's rounds, their quartiles, and the ratio of the medians."""
    heads = "".join(f"{f'{column} {unit}':>14}{'quartiles':>15}{'ratio':>7}" for column in columns)
    print(f"\n{title:{NAME_WIDTH}}{heads}")
    for name in next(iter(columns.values())):
        cells = ""
        for rates in columns.values():
            low, middle, high = quantiles(rates[name], n=4, method="inclusive")
            cells += f"{middle:14.2f}{f'{low:.2f}-{high:.2f}':>15}{middle / median(rates[yardstick]):7.2f}"
        print(f"{name:{NAME_WIDTH}}{cells}", flush=True)


def print_latencies(title: str, seconds: Samples, yardstick: str) -> None:
    heads = f"{'p50 µs':>14}{'quartiles':>15}{'ratio':>7}{'p99 µs':>14}{'ratio':>7}"
    print(f"\n{title:{NAME_WIDTH}}{heads}")
    for name, samples in seconds.items():
        low, middle, high, tail = (1e6 * percentile(samples, percent) for percent in (25, 50, 75, 99))
        usual, rare = (1e6 * percentile(seconds[yardstick], percent) for percent in (50, 99))
        cells = (
            f"{middle:14.0f}{f'{low:.0f}-{high:.0f}':>15}{middle / usual:7.2f}{tail:14.0f}{tail / rare:7.2f}"
        )
        print(f"{name:{NAME_WIDTH}}{cells}", flush=True)


def print_figures(title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
    """A cell is empty where its column has no such row."""
    print(f"\n{title:{NAME_WIDTH + 6}}" + "".join(f"{name:>19}" for name in columns))
    for row in dict.fromkeys(row for figures in columns.values() for row in figures):
        cells = (f"{figures[row]:19.3f}" if row in figures else " " * 19 for figures in columns.values())
        print(f"{row:{NAME_WIDTH + 6}}{''.join(cells)}", flush=True)

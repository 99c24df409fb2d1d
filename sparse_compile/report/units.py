"""Figures for people: three significant digits, and nothing for a figure that is absent."""

import math


def digits(value: float | None, suffix: str = "") -> str:
    if value is None:
        return ""
    rounded = float(f"{value:.3g}")
    places = max(0, 2 - math.floor(math.log10(abs(rounded)))) if rounded else 0
    return f"{rounded:.{places}f}{suffix}"


def seconds(value: float | None) -> str:
    if value is None:
        return ""
    for scale, unit in (1e6, " µs"), (1e3, " ms"):
        if value * scale < 999.5:
            return digits(value * scale, unit)
    return digits(value, " s")


def size(value: float | None) -> str:
    if value is None:
        return ""
    for scale, unit in (2**10, " KiB"), (2**20, " MiB"):
        if value / scale < 999.5:
            return digits(value / scale, unit)
    return digits(value / 2**30, " GiB")


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 3 else f"{digits(ratio)}x"

"""How a change and its interval are written. Gates and views share this, so that they show the same digits."""

import math

from cftokens.evaluation.intervals import Interval


def change_and_interval(change: float, interval: Interval | None) -> tuple[str, str]:
    """Such as "−0.017" and "−0.081 to +0.046". All three numbers have the same decimals."""
    decimals = _decimals(max(abs(value) for value in (change, *(interval or ()))))
    if interval is None:
        return _signed(change, decimals), "no interval"
    low, high = interval
    return _signed(change, decimals), f"{_signed(low, decimals)} to {_signed(high, decimals)}"


def mean_and_interval(mean: float, interval: Interval | None, largest: float) -> tuple[str, str]:
    """Such as "0.354" and "0.200 to 0.508". All arms' means get the decimals that suit the `largest` of them."""

    def written(value: float) -> str:
        return f"{value:z,.{_decimals(largest)}f}".replace("-", "−")

    return written(mean), " to ".join(map(written, interval)) if interval else "no interval"


def level(confidence: float) -> str:
    return f"{100 * confidence:.4g}%"


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def _decimals(largest: float) -> int:
    if largest < 1e-9:  # rounding alone
        return 3
    leading_digit = math.floor(math.log10(largest))
    if largest <= 1:
        return max(3, 1 - leading_digit)
    return max(0, 2 - leading_digit)


def _signed(value: float, decimals: int) -> str:
    if round(value, decimals) == 0:
        return "0"
    return f"{value:+,.{decimals}f}".replace("-", "−")

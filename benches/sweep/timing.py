"""Timing one case, as `main.rs` does."""

import time
from collections.abc import Callable
from typing import Any

PATIENCE_SECONDS = 0.3

Job = tuple[str, str, Callable[[], Any]]
"""The name of a case, who runs it, and what gives its result."""


def best(run: Callable[[], Any]) -> tuple[float, Any]:
    """The least time of two runs or more, and the last result."""
    first, times = time.perf_counter(), list[float]()
    while True:
        began = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - began)
        if len(times) > 1 and time.perf_counter() - first > PATIENCE_SECONDS:
            return min(times), result
        del result

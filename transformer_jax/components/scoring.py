"""What a metric says of itself: its direction, and how the counts of sentences become one score."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

Count = TypeVar("Count", bound=Callable[..., Any])


class Scoring(NamedTuple):
    higher_is_better: bool
    combine: Callable[[Sequence[float]], float] | None
    title: str


def metric(
    *, higher_is_better: bool, combine: Callable[[Sequence[float]], float] | None = None, title: str = ""
) -> Callable[[Count], Count]:
    """Goes with `register("metric", NAME)` on a function of one test sentence, or of one block of a test text.

    The function asks by name for what it needs: `source`, `hypothesis` and `reference` as text, or of the reference
    its loss in `nats`, its `tokens`, and its `size` in bytes. A language model also offers the arrays
    `predictions` and `labels`. It returns a number, and the score is the mean of those.

    Args:
      combine: for a score that is no mean. The function then returns a list of counts, and this gets their sums.
      title: its name in tables.
    """

    def decorate(count: Count) -> Count:
        vars(count)["scoring"] = Scoring(higher_is_better, combine, title)
        return count

    return decorate

"""The ways in which a command ends early."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can mend: what is wrong, and what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


class Diverged(UserError):
    """Training produced a loss or a weight that is not finite."""


class Stopped(Exception):
    """A signal ended the work, and the same command goes on from where it stopped."""


def suggest(word: str, choices: Iterable[str], show: int = 16) -> str:
    """A remedy for a mistyped word: the nearest choice, and all of them if they are few."""
    options = list(choices)
    nearest = difflib.get_close_matches(word, options, n=1, cutoff=0.55)
    guess = f"Did you mean {nearest[0]}? " if nearest else ""
    listing = f"The choices are: {', '.join(options)}." if len(options) <= show else "--helpfull lists the choices."
    return guess + listing

"""Lists of numbers on the command line."""

import re
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def numbers(flag: str, text: str, kind: Callable[[str], Number]) -> list[Number]:
    """Reads `2,8`, `2x8` or `(2, 8)`."""
    try:
        return [kind(part) for part in re.split("[,xX]", text.strip("()[], "))]
    except ValueError:
        raise ValueError(f"{flag} takes numbers separated by commas, such as 2,8, not {text!r}") from None

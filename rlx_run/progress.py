"""How long jobs report to whoever shows a progress bar."""

from collections.abc import Callable

# (what is being done, how much is done, how much there is). A job ends with the two equal.
Progress = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
    """The library's default."""

"""The one progress bar, with the time left, for work that comes in unequal steps."""

from tqdm.auto import tqdm


class Progress:
    """A context manager. Work is counted in any unit that is proportional to its time."""

    def __init__(self, is_shown: bool = False, name: str = "", total: float = 1.0) -> None:
        layout = "{l_bar}{bar}| [{elapsed}, about {remaining} left]"
        self._bar = tqdm(desc=name, total=total, bar_format=layout, smoothing=0, disable=not is_shown, leave=False)

    def plan(self, work: float) -> None:
        """Say how much work is still to come."""
        self._bar.total = self._bar.n + work

    def describe(self, name: str) -> None:
        self._bar.set_description_str(name)

    def advance(self, work: float = 1.0) -> None:
        self._bar.update(min(work, self._bar.total - self._bar.n))

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

"""One progress bar, with the time left, for work that comes in stages of unequal steps."""

from tqdm.auto import tqdm


class Progress:
    """A context manager. Each stage has a share of the bar, and counts its own work in any unit."""

    def __init__(self, is_shown: bool = False) -> None:
        layout = "{l_bar}{bar}| [{elapsed}, about {remaining} left]"
        self._bar = tqdm(total=1.0, bar_format=layout, smoothing=0, disable=not is_shown, leave=False)
        self._end = self._per_unit = 0.0

    def stage(self, name: str, share: float, units: float) -> None:
        self._bar.update(self._end - self._bar.n)
        self._bar.set_description_str(name)
        self._end, self._per_unit = min(self._end + share, 1.0), share / (units or 1)

    def advance(self, units: float = 1.0) -> None:
        self._bar.update(min(units * self._per_unit, self._end - self._bar.n))

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

"""One rank that takes itself for several, so that every collective goes through a real process group of one."""


class Several(int):
    """The number 1, except to the comparisons by which a single rank skips its collectives."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return other is self or (other != 1 and int(self) == other)

    def __gt__(self, other):
        return other == 1 or int(self) > other

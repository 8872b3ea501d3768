# SHIM: prepare/pool.py judges its own workers
from collections.abc import Iterable


class Stillness:
    def __init__(self, timeout: float) -> None:
        pass

    def longest(self, pids: Iterable[int]) -> float:
        return 0.0

"""How far a run has read its data: a cursor for each corpus, and whose turn it is."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from codsworth.config.schema import Config
from codsworth.config.stages import block_length, stages_from
from codsworth.data.corpus import Corpus
from codsworth.data.order import Turns
from codsworth.data.packing import Spans
from codsworth.data.walks import Cursor, Walk, open_walk


@dataclass(frozen=True)
class Position:
    step: int  # the last one done
    samples: int  # that have been taken or skipped
    corpora: tuple[Cursor, ...]
    quotas: tuple[int, ...] = ()  # the weights at which the last sample was taken
    turn: int = 0  # samples since they last changed
    set_aside: tuple[Cursor, ...] = ()  # corpora that a branch has dropped, and a later one may take up again

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = json.loads(json.dumps(asdict(self)))  # Tuples become lists.
        return plain

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "Position":
        corpora, set_aside = (
            tuple(Cursor(**{name: _tuples(value) for name, value in cursor.items()}) for cursor in saved[key])
            for key in ("corpora", "set_aside")
        )
        return Position(saved["step"], saved["samples"], corpora, tuple(saved["quotas"]), saved["turn"], set_aside)


def is_position(saved: Mapping[str, Any]) -> bool:
    """An older checkpoint has only a count of samples."""
    return "turn" in saved


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def beginning(corpus: Corpus, config: Config, step: int = 0) -> Position:
    """Nothing read yet, and every corpus shuffled to suit the contexts of all steps after `step`."""
    to_come, packing = stages_from(config, step + 1), config.data.packing
    # Unless rows are packed, those of one context are no fixed number of another's.
    by_documents = packing == "whole" or (packing == "padded" and len({stage.seq_len for stage in to_come}) > 1)
    block = 0 if by_documents else block_length(to_come)
    cursors = (Cursor(store.content, (config.seed, index), packing, block) for index, store in enumerate(corpus.train))
    return Position(step, 0, tuple(cursors))


def by_count(corpus: Corpus, config: Config, step: int, samples: int) -> Position:
    """Older runs saved only a count of samples, which is enough where the weights and the context never change."""
    position = beginning(corpus, config)
    walks = open_walks(corpus, position, config.train.seq_len)
    return Reader(position, walks, corpus.weights, config.train.seq_len).after(samples, step)


def open_walks(corpus: Corpus, position: Position, seq_len: int) -> list[Walk]:
    return [open_walk(store, cursor, seq_len) for store, cursor in zip(corpus.train, position.corpora)]


class Reader:
    """The samples that follow a position, for as long as the weights and the context stay as they are."""

    def __init__(self, position: Position, walks: Sequence[Walk], weights: Sequence[float], seq_len: int) -> None:
        """`walks` are any earlier ones over the same stores, whose indexes need not be made again."""
        self._position, self._turns = position, Turns(weights)
        self.walks = [replace(walk, cursor=cursor, seq_len=seq_len) for walk, cursor in zip(walks, position.corpora)]
        self._turn = position.turn if position.quotas == self._turns.quotas else 0
        self._had = self._turns.taken(self._turn)

    def rows(self, samples: Sequence[int]) -> list[tuple[int, Spans]]:
        """The corpus of each sample, and where in it the row lies."""
        corpora, nth = self._turns.at(self._turn + np.array(samples, np.int64))
        own = {
            corpus: iter(self.walks[corpus].rows((nth[corpora == corpus] - self._had[corpus]).tolist()))
            for corpus in set(corpora.tolist())
        }
        return [(corpus, next(own[corpus])) for corpus in corpora.tolist()]

    def taken(self, samples: int) -> list[int]:
        """How many of the next so many samples each corpus gives."""
        return [now - before for now, before in zip(self._turns.taken(self._turn + samples), self._had)]

    def after(self, samples: int, step: int) -> Position:
        before = replace(self._position, step=step)
        if not samples:
            return before
        cursors = tuple(walk.after(rows) for walk, rows in zip(self.walks, self.taken(samples)))
        quotas, turn = self._turns.quotas, self._turn + samples
        return replace(before, samples=before.samples + samples, corpora=cursors, quotas=quotas, turn=turn)

# SHIM: use codsworth.data.{sampler.Position, dataset.initial_position}; by_count and is_position go to migrate.py
from codsworth.data.dataset import initial_position as beginning
from codsworth.data.sampler import Position, Sampler, open_shuffle  # noqa: F401


def is_position(saved):
    return "turn" in saved


def by_count(corpus, config, step, samples):
    position, seq_len = beginning(corpus, config), config.train.seq_len
    shuffles = [open_shuffle(store, cursor, seq_len) for store, cursor in zip(corpus.train, position.corpora)]
    return Sampler(shuffles, position, corpus.weights, seq_len).advance(samples, step)

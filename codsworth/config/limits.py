"""How large and how deep a config may be. These lie far beyond any real run, and turn a slip into a quick refusal."""

from collections.abc import Iterator, Mapping

from codsworth.errors import UserError

WHERE = "(see Limits in docs/configuration.md)"

DEPTH = 16  # levels of lists, dicts and brackets
VALUES = 20_000  # in one config, with every YAML alias counted each time that it is used
FILE_BYTES = 2**20
SWEEP_RUNS = 1000  # also the most that a Slurm job array takes by default

WHOLE_NUMBER = 10**18  # fits a 64-bit integer
NUMBER = 1e38  # fits a 32-bit float
MOST: dict[str, float] = {
    "seed": 2**64 - 1,
    "model.size": 10**12,
    "model.layers": 1024,
    "model.width": 2**17,
    "model.heads": 4096,
    "model.kv_heads": 4096,
    "model.head_dim": 4096,
    "model.ffn": 2**20,
    "model.vocab_size": 2**22,
    "data.vocab_size": 2**22,
    "data.num_workers": 256,
    "data.prefetch_factor": 1024,
    "train.steps": 10**12,
    "train.seq_len": 2**24,
    "train.global_batch": 2**20,
    "train.threads": 4096,
    "init.skip_batches": 10**12,
    "dist.timeout": 10**9,
    "cluster.nodes": 2**16,
    "cluster.gpus": 1024,
    "cluster.tasks": 1024,
    "plan.gpus": 2**20,
    "ladder.predict": 10**12,
}


def check_number(key: str, number: float, limit_of: str | None = None) -> None:
    most = MOST.get(limit_of or key, WHOLE_NUMBER if isinstance(number, int) else NUMBER)
    if abs(number) > most:
        limit = f"{most:,}" if isinstance(most, int) else most
        raise UserError(f"{key} is over its limit of {limit} {WHERE}. Choose a smaller value.")


def check_brackets(key: str, text: str) -> None:
    """Before parsing, because the parsers of Hydra and OmegaConf take minutes or overflow the stack on deep text."""
    depth = 0
    for character in text:
        depth = max(0, depth + (character in "[{(") - (character in "]})"))
        if depth > DEPTH:
            raise too_deep(key)


def too_deep(what: object) -> UserError:
    return UserError(f"{what} is nested deeper than the limit of {DEPTH} levels {WHERE}. Flatten it.")


def scalars(tree: object, what: object) -> Iterator[tuple[tuple[object, ...], object]]:
    """Each value in nested dicts and lists with the path to it. Refuses a tree that is too deep or too large."""
    pending: list[tuple[tuple[object, ...], object]] = [((), tree)]
    for path, node in pending:
        if len(path) > DEPTH:
            raise too_deep(what)
        if len(pending) > VALUES:
            raise UserError(f"{what} has more than the limit of {VALUES:,} values {WHERE}. Shorten it.")
        if isinstance(node, Mapping):
            pending += [((*path, name), inner) for name, inner in node.items()]
        elif isinstance(node, list | tuple):
            pending += [((*path, index), inner) for index, inner in enumerate(node)]
        else:
            yield path, node


def check_tree(tree: object, what: object) -> None:
    for path, value in scalars(tree, what):
        key = ".".join(map(str, path)) or str(what)
        if isinstance(value, str) and "${" in value:
            check_brackets(key, value)
        if isinstance(value, int) and value.bit_length() > 1000:  # Python refuses even to print a much longer one.
            check_number(key, value)

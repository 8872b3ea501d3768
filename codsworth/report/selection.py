"""How --baseline and --label name runs: by a path, or by KEY=VALUE."""

from collections.abc import Collection, Sequence

from codsworth import bucket
from codsworth.config.keys import as_number, value
from codsworth.errors import UserError
from codsworth.report.results import Result
from codsworth.report.score_files import ScoreFile

Source = Result | ScoreFile
Labels = dict[Source | str, str]  # of runs and files, and of columns by their names


def select(name: str, sources: Sequence[Source]) -> list[Source]:
    """A folder stands for the runs in it."""
    key, equals, text = name.partition("=")

    def spelt(given: object) -> str:
        return str(as_number(str(given))).lower().replace("null", "none")

    def has_value(source: Source) -> bool:
        if not (equals and isinstance(source, Result)):
            return False
        found = value(source.config, f"{key}.name") or value(source.config, key)  # as in optim=adamw
        return spelt(source.code() if key == "code" else found) == spelt(text)

    path = bucket.copy_of(name, "reading").resolve()
    named = [one for one in sources if one.path.resolve() == path]
    return named or [one for one in sources if (name and one.path.resolve().is_relative_to(path)) or has_value(one)]


def parse_labels(given: Sequence[str], sources: Sequence[Source], columns: Collection[str]) -> Labels:
    """Each is OLD=NEW. Both may hold an = too, so OLD is the longest beginning that names anything."""
    labels: Labels = {}
    for text in given:
        parts = text.split("=")
        for count in reversed(range(1, len(parts))):
            old = "=".join(parts[:count])
            if chosen := [old] if old in columns and (len(parts) == 2 or "." not in old) else select(old, sources):
                labels |= dict.fromkeys(chosen, "=".join(parts[count:]))
                break
        else:
            raise UserError(
                f"--label {text} names no run, file or column here. Write it like runs/a=Ours, optim.lr=0.01=Low or "
                "val_bpb=BPB."
            )
    return labels

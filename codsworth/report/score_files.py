"""Scores that belong to no run: those in an eval.output file, and in one of lm-eval's results."""

import json
from pathlib import Path

from codsworth.checkpoint.metrics import Record, is_number, with_shots_in_names
from codsworth.errors import UserError, first_line


class ScoreFile:
    """It answers what a table asks of a run's Result."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: Record = {}
        try:
            content = json.loads(path.read_bytes())
            tasks = _from_lm_eval(content) if "configs" in content or "versions" in content else content
            for task, summary in tasks.items():
                if task != "val":
                    self.latest |= with_shots_in_names({f"{task}/{name}": x for name, x in summary.items()})
                elif summary["val_text"]:  # Otherwise the model had trained on that text.
                    self.latest |= {name: summary[name] for name in ("val_loss", "val_bpb", "val_text")}
            if not any("val_bpb" in summary or "n" in summary for summary in tasks.values()):
                raise ValueError("it has no task")
            if not self.latest:
                raise ValueError("the model had trained on its text")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path} holds no scores ({first_line(error)}). Name a run, a file that `codsworth eval` wrote to "
                "eval.output, or lm-eval's results_*.json."
            ) from None

    def val_text(self) -> str | None:
        return self.latest.get("val_text")

    def metrics(self, kind: str) -> dict[str, float | None]:
        numbers = {name: x for name, x in self.latest.items() if is_number(x) and not name.endswith("_stderr")}
        return {
            name: x for name, x in numbers.items() if kind == ("count" if name.endswith(("/n", "/seen")) else "score")
        }


def _from_lm_eval(content: Record) -> dict[str, Record]:
    """A metric's name ends in its filter, as in acc,none."""
    tasks = {}
    for task, results in content["results"].items():
        named = {name.removesuffix(",none"): x for name, x in results.items() if "_stderr" not in name}
        named["n"] = content.get("n-samples", {}).get(task, {}).get("effective")
        shots = content.get("n-shot", {}).get(task)
        tasks[task] = named | ({"shots": shots} if shots else {})
    return tasks

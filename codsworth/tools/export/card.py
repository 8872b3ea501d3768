"""README.md, in the form of a model card on the hub: the recipe, the data, the curves and the scores."""

import json
import math
from pathlib import Path
from typing import Any

import yaml

from codsworth.checkpoint.ancestry import averaged, run_of
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import by_section
from codsworth.config.recipe import recipe_keys, value
from codsworth.config.schema import Config
from codsworth.config.validation import corpora
from codsworth.model import carried
from codsworth.report.report import draw
from codsworth.report.results import Result, read_result
from codsworth.report.tables import Column, as_markdown, markdown_text, mean_of
from codsworth.tools.export.source import Source

CURVES = "curves.png"


def write_card(source: Source, folder: Path, dtype: str) -> None:
    """A checkpoint that was copied away from its run knows only itself, and gets a short card."""
    sections = {"Use": _usage(source, folder.name), "Model": _figures(source, dtype)}
    if run := run_of(source.path):
        result = read_result(run, until=source.state["step"])
        sections |= {"Scores": _scores(source, result), "Data": _data(run), "Recipe": _recipe(source, run)}
        if result.scores:
            draw([run], folder / CURVES, "tokens", ["loss", "val_loss*"], label=folder.name)
            sections["Curves"] = f"![The losses of the whole run]({CURVES})"
    about = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["codsworth"]}
    parts = [f"---\n{yaml.safe_dump(about)}---", f"# {markdown_text(folder.name)}", _origin(source)]
    parts += [f"## {title}\n\n{text.strip()}" for title, text in sections.items()]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _origin(source: Source) -> str:
    step, count = source.state["step"], len(averaged(source.path))
    weights = f"the mean of {count} checkpoints up to step {step:,}" if count else f"those of step {step:,}"
    return f"A causal language model, trained with Codsworth. Its weights are {weights}."


def _usage(source: Source, name: str) -> str:
    if source.description["model_type"] == "codsworth-factory":
        return (
            "Install Codsworth and the package that defines the model. Then: `codsworth sample --trust-remote-code .`"
        )
    has_code = carried.MODEL_FILE in source.state["files"] or "auto_map" in source.description
    prompt = '[{"role": "user", "content": "Hello"}]' if source.chat_template else '"Once upon a time"'
    return (
        "```python\nfrom transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", {name!r}{", trust_remote_code=True" * has_code})\n'
        f'print(generate({prompt}, max_new_tokens=40)[0]["generated_text"])\n```'
    )


def _figures(source: Source, dtype: str) -> str:
    settings = source.description
    figures = {
        "Architecture": settings["model_type"],
        "Parameters": f"{sum(map(math.prod, source.weights.shapes.values())):,}",
        "Context": f"{source.state['parts']['data']['seq_len']:,} tokens",
        "Vocabulary": f"{source.tokenizer.size:,} tokens",
        "Weights": dtype,
        "Training tokens": f"{source.state['parts']['trainer']['tokens']:,}",
        "Hardware": f"{source.state['hardware']['world_size']} x {source.state['hardware']['device']}",
    }
    return as_markdown([("", list(figures)), ("", list(figures.values()))])


def _scores(source: Source, result: Result) -> str:
    if not result.scores:
        return "The run had not been scored by this step."
    if averaged(source.path):
        whose = f"These are the scores of the run at step {result.scored_at:,}, and not of the mean."
    elif result.scored_at != source.state["step"]:
        whose = f"These are the scores of step {result.scored_at:,}, the last that was scored before these weights."
    else:
        whose = "These are the scores of these weights."
    totals = result.totals()
    cost = f"{totals['flops']:.3g} FLOPs and " if totals["flops"] else ""
    items = [mean_of([result.counts.get(f"{name.rpartition('/')[0]}/n")], ",") for name in result.scores]
    columns: list[Column] = [
        ("Metric", list(result.scores)),
        ("Value", [mean_of([x], ".4f") for x in result.scores.values()]),
    ]
    return (
        f"{whose} Training had taken {cost}{totals['hours']:.3g} hours by then. `val_loss` is in nats for each token "
        "of held-out text, and `val_bpb` in bits for each byte.\n\n"
        + as_markdown([*columns, *[("Items", items)] * bool(result.counts)])
    )


def _data(run: RunDir) -> str:
    entries = corpora(run.config().data)
    names = [_shareable(data.source or data.dir or "Python's standard library") for data, _ in entries]
    weights = [mean_of([weight], "g") for _, weight in entries]
    table = as_markdown([("Corpus", names), *[("Weight", weights)] * (len(entries) > 1)])
    return f"{table}\nThe fingerprint of the tokens is `{run.provenance()['data']['fingerprint'][:12]}`."


def _recipe(source: Source, run: RunDir) -> str:
    """Only the keys that decide the result. The others describe the author's machines and accounts."""
    config, record = run.config(), run.provenance()
    values = {key: value(config, key) for key in recipe_keys(config)}
    values |= {f"optim.{key}": found for key, found in source.state["auto"].items()}
    if config.model.name or config.model.factory:  # The keys of our own model's shape say nothing of it.
        values = {key: x for key, x in values.items() if not key.startswith("model.") or x != value(Config(), key)}
    given = {key: x for key, x in values.items() if x not in (None, ())}
    recipe = yaml.safe_dump(by_section(_shareable(json.loads(json.dumps(given)))), sort_keys=False, allow_unicode=True)
    versions = ", ".join(f"{name} {record['versions'].get(name)}" for name in ("codsworth", "torch"))
    commit = f", at commit `{record['git']['commit'][:12]}`" if record.get("git") else ""
    return f"Trained with {versions}{commit}.\n\n````yaml\n{recipe}````"


def _shareable(node: Any) -> Any:
    """With each absolute path cut to its last part, since the rest tells of the author's disks."""
    if isinstance(node, dict):
        return {name: _shareable(inner) for name, inner in node.items()}
    if isinstance(node, list):
        return list(map(_shareable, node))
    return f".../{Path(node).name}" if isinstance(node, str) and node.startswith(("/", "~/")) else node

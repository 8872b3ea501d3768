"""README.md, in the form of a model card on the hub: the recipe, the data, the curves and the scores."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from huggingface_hub import try_to_load_from_cache

from codsworth.checkpoint.checkpoints import MEAN_OF
from codsworth.checkpoint.run_dir import run_of, trained_on
from codsworth.config.checks import corpora
from codsworth.config.keys import flatten, nest, recipe_keys, to_dict
from codsworth.config.schema import Config
from codsworth.config.stages import stages
from codsworth.data.store import read_origin
from codsworth.export.saved_model import SavedModel
from codsworth.files import write_text
from codsworth.model.identity import MODEL_FILE
from codsworth.report.plot import draw
from codsworth.report.results import Result
from codsworth.report.table_formats import as_markdown, escape_markdown, number_column

TERMS = {  # by a part of a source's name
    "climbmix": "It has trained on NVIDIA's ClimbMix, which is licensed CC BY-NC 4.0: for non-commercial use only."
}


def write_card(model: SavedModel, folder: Path, dtype: str) -> None:
    """A checkpoint that was copied away from its run knows only itself, and gets a short card."""
    state = model.state
    count = len(model.state.get(MEAN_OF, ()))
    whose = f"the mean of {count} checkpoints up to" if count else "those of"
    card = f"""\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- codsworth
---

# {escape_markdown(folder.name)}

A causal language model, trained with Codsworth. Its weights are {whose} step {state["step"]:,}.

## Use

{_usage(model, folder.name)}

## Model

| | |
| --- | --- |
| Architecture | {escape_markdown(model.config["model_type"])} |
| Parameters | {sum(map(math.prod, model.weights.shapes.values())):,} |
| Context | {state["parts"]["data"]["seq_len"]:,} tokens |
| Vocabulary | {model.tokenizer.size:,} tokens |
| Weights | {dtype} |
| Training tokens | {state["parts"]["trainer"]["tokens"]:,} |
| Hardware | {state["hardware"]["world_size"]} x {escape_markdown(state["hardware"]["device"])} |
"""
    if run := run_of(model.path):
        result = Result(run, until=state["step"])
        origin = run.provenance()
        sources = (one.source or one.dir or "Python's standard library" for one in corpora(result.config.data))
        so_far = stages(result.config)
        tokens = [one.within(range(state["step"] + 1)).tokens for one in so_far]
        shares = np.average([np.divide(one.weights, sum(one.weights)) for one in so_far], 0, tokens)
        mixture = [["Corpus", *(_shareable(one, "source") for one in sources)], number_column("Share", shares, ".3g")]
        commit = f", at commit `{origin['git']['commit'][:12]}`" if origin["git"] else ""
        made_from = {read_origin(store.path)["settings"].get("source") for store in trained_on(run)}
        made_from |= {one.source for one in corpora(result.config.data)}
        terms = "".join(f"\n{TERMS[name]}\n" for name in TERMS if name in str(made_from).lower())
        if origin["parent"] or result.config.model.is_pretrained:
            terms += "\nThis run began from trained weights, whose own data is not listed here.\n"
        card += f"""
## Scores

{_scores(model, result)}
## Data

{as_markdown(mixture)}
The fingerprint of the tokens is `{origin["data"]["fingerprint"][:12]}`.
{terms}
## Recipe

Trained with codsworth {origin["versions"]["codsworth"]}, torch {origin["versions"].get("torch")}{commit}.

````yaml
{_recipe(result.config, state["auto"])}````
"""
        if result.metrics("score"):
            draw([run], folder / "curves.png", "tokens", ["loss", "val_loss*"], [f"{run.path}={folder.name}"])
            card += "\n## Curves\n\n![The losses of the whole run](curves.png)\n"
    write_text(folder / "README.md", card)


def _usage(model: SavedModel, name: str) -> str:
    if model.config["model_type"] == "codsworth-factory":
        return (
            "Install Codsworth and the package that defines the model. Then: `codsworth sample --trust-remote-code .`"
        )
    has_code = MODEL_FILE in model.state["files"] or "auto_map" in model.config
    prompt = '[{"role": "user", "content": "Hello"}]' if model.tokenizer.template else '"Once upon a time"'
    return f"""\
```python
from transformers import pipeline

generate = pipeline("text-generation", {name!r}{", trust_remote_code=True" if has_code else ""})
print(generate({prompt}, max_new_tokens=40)[0]["generated_text"])
```"""


def _scores(model: SavedModel, result: Result) -> str:
    if not (scores := result.metrics("score")):
        return "The run had not been scored by this step.\n"
    whose = "these weights"
    if MEAN_OF in model.state:
        whose = f"the run at step {result.scored_at:,}, and not of the mean"
    elif result.scored_at != model.state["step"]:
        whose = f"step {result.scored_at:,}, the last that was scored before these weights"
    totals = result.totals()
    flops = f"{totals['flops']:.3g} FLOPs and " if totals["flops"] else ""
    columns = [["Metric", *scores], number_column("Value", scores.values(), ".4f")]
    if counts := result.metrics("count"):
        columns.append(number_column("Items", (counts.get(f"{name.rpartition('/')[0]}/n") for name in scores), ","))
    return (
        f"These are the scores of {whose}. Training had taken {flops}{totals['hours']:.3g} hours by then. `val_loss` "
        f"is in nats for each token of held-out text, and `val_bpb` in bits for each byte.\n\n{as_markdown(columns)}"
    )


def _recipe(config: Config, auto: dict[str, float]) -> str:
    """Only the keys that decide the result. The others, and callbacks, tell of the author's machines and accounts."""
    saved = flatten(to_dict(config))
    defaults = flatten(to_dict(Config()))
    values = {key: saved[key] for key in recipe_keys(config) if saved[key] not in (None, []) and key != "callbacks"}
    if config.model.name or config.model.factory:  # The keys of our own model's shape say nothing of it.
        values = {key: x for key, x in values.items() if not key.startswith("model.") or x != defaults.get(key)}
    values |= {f"optim.{key}": x for key, x in auto.items()}
    return yaml.safe_dump(nest(_shareable(values)), sort_keys=False, allow_unicode=True)


def _shareable(node: Any, key: str = "") -> Any:
    """A path is cut to its last part, unless it is a name on the hub. Text that a user's own code gets is left out."""
    if isinstance(node, dict):
        return {name: _shareable(inner, f"{key}.{name}") for name, inner in node.items()}
    if isinstance(node, list):
        return [_shareable(inner, key) for inner in node]
    if not isinstance(node, str) or key.endswith("_target_"):
        return node
    if ".factory." in key:
        return "..."
    if node.startswith("hf://") or key.endswith(("separator", "_token")):
        return node
    is_name = re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", node) and len(node) < 96
    if is_name and any(try_to_load_from_cache(node, file) for file in ("config.json", "tokenizer.json")):
        return node
    return f".../{Path(node).name}" if "/" in node else node

"""Prints the lowest version that pyproject.toml allows of each package, extras included, as requirements for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [one for name, extra in project["optional-dependencies"].items() if name != "all" for one in extra]
for requirement in [*project["dependencies"], *extras]:
    name, lowest = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    if name != "torch":  # The environment that these are laid over has it.
        print(f"{name}=={lowest}")

"""Making the user's own model, optimizer or callback from a config node with a `_target_`."""

import inspect
from collections.abc import Mapping
from typing import Any

import hydra
from hydra.errors import InstantiationException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from codsworth.config.load import escaped
from codsworth.errors import UserError, causes, first_line


def instantiate(key: str, node: Mapping[str, Any], *args: object, **kwargs: object) -> Any:
    """Call the node's target with these arguments and the node's other keys. This runs the user's code."""
    try:
        arguments: Any = OmegaConf.to_container(OmegaConf.create(escaped(node, but_for_env=True)), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{key} cannot be made: {first_line(error)}. Set that variable for each launch.") from None
    # Text goes past Hydra, which would resolve any ${...} in it once more.
    texts = {name: arguments.pop(name) for name, x in list(arguments.items()) if isinstance(x, str) and name[0] != "_"}
    try:
        # Bound first and called here, so that an error inside their code keeps its own traceback.
        target = hydra.utils.instantiate(OmegaConf.create(escaped(arguments)), _partial_=True, _convert_="all")
    except InstantiationException as error:
        *_, cause = causes(error)
        raise UserError(
            f"{key}._target_={node['_target_']} cannot be loaded: {first_line(cause)}. "
            "Check the name, and install its package or put it on PYTHONPATH."
        ) from error
    kwargs = {name: value for name, value in kwargs.items() if name not in node} | texts
    try:
        inspect.signature(target).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{node['_target_']} does not take these arguments: {first_line(error.__cause__ or error)}. "
            f"Check the keys under {key}."
        ) from error
    return target(*args, **kwargs)

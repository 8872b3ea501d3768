# SHIM: use config.keys, and checkpoint.locate.{run_path,run_recipe}
from codsworth.config.keys import changed, differing_keys, recipe_keys, value  # noqa: F401


def run_path(config):
    from codsworth.checkpoint import locate

    return locate.run_path(config)


def recipe_hash(config):
    return run_path(changed(config, run={"dir": None})).name[-8:]

# SHIM: use api.compose, saved_config.read_config, keys.to_dict, yaml_files.{CONF,PACKAGE,to_yaml}
from codsworth.checkpoint.saved_config import read_config  # noqa: F401
from codsworth.config.keys import to_dict  # noqa: F401
from codsworth.config.yaml_files import CONF, PACKAGE, to_yaml  # noqa: F401

ConfigLike = object
GROUPS = ("experiment", "model", "data", "optim", "cluster")


def compose(overrides, saved=None):
    from codsworth import api, app

    return (
        app.parse_command_line("train", [*overrides, f"--config={saved}"]).configs()[0]
        if saved
        else api.compose(overrides)
    )


as_config = compose

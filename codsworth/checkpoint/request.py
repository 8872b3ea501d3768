# SHIM: training/loop.py's train takes a finished Config, and codsworth.train is api.train
from codsworth.config.schema import Config


def from_python(given):
    from codsworth.api import Request

    request = Request()
    return given if isinstance(given, Config) else request.settle(request.from_python(given))


def from_command_line(commands, overrides, multirun, saved, config_dir):  # SHIM: use app.parse_command_line().configs()
    from codsworth.app import parse_command_line

    flags = (["-m"] if multirun else []) + ([f"--config={saved}"] if saved else [])
    return parse_command_line(commands[0], [*commands[1:], *overrides, *flags]).configs()

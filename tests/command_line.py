"""What a command line stands for, without running it."""

from pathlib import Path

from codsworth.app import parse_command_line


def configs(words, command="train"):
    """One for each run, in its folder. `words` is a list, or text to split."""
    return parse_command_line(command, words.split() if isinstance(words, str) else list(map(str, words))).configs()


def config(words, command="train"):
    [only] = configs(words, command)
    return only


def experiment(text, name="mine", header="# @package _global_\n"):
    """Writes the user's own, and returns the override that chooses it."""
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path(f"conf/experiment/{name}.yaml").write_text(header + text)
    return f"+experiment={name}"

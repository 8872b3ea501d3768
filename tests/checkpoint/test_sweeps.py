import shutil
from pathlib import Path

from codsworth.checkpoint.request import from_command_line, from_python
from codsworth.config.compose import compose, to_yaml
from codsworth.config.recipe import recipe_hash, run_path


def configs(words, saved=None):
    return from_command_line(["train"], words.split(), True, saved, Path("conf"))


def folders(words, saved=None):
    return [run_path(config) for config in configs(words, saved)]


def begin(words, finished):
    for config in configs(words):
        run_path(config).mkdir(parents=True)
        shutil.copy(finished / "provenance.json", run_path(config))
        (run_path(config) / "config.yaml").write_text(to_yaml(config))
    return folders(words)


def test_names_hold_the_swept_values_that_decide_the_result():
    first, same, *_ = folders("model=30m,tiny train.steps=5 optim.lr=0.01,0.02 log.every=1,2 run.dir=s")
    recipe = recipe_hash(compose(["model=30m", "train.steps=5", "optim.lr=0.01"]))
    assert first == same == Path(f"s/demo-model=30m+optim.lr=0.01-{recipe}")
    long = folders(f"data.source=../{'é' * 300}/a.txt,../{'é' * 300}/b.txt")
    assert all(folder.parent == Path("runs") and len(folder.name.encode()) < 80 for folder in long)
    assert "_a.txt-" in long[0].name


def test_a_folder_without_values_is_resumed():
    plain = Path("s", run_path(compose(["seed=1"])).name)
    plain.mkdir(parents=True)
    fresh, resumed = folders("seed=0,1 run.dir=s")
    assert resumed == plain and "seed=0" in fresh.name


def test_a_run_keeps_its_folder_in_a_wider_sweep_and_alone(finished):
    begun = begin("optim.lr=0.01,0.02", finished)
    assert folders("optim.lr=0.01,0.02 seed=0,1")[::2] == begun
    assert folders("optim.lr=0.01") == [run_path(from_python(["optim.lr=0.01"]))] == begun[:1]
    assert folders("", begun[0] / "config.yaml") == begun[:1]
    assert folders("seed=5", begun[0] / "config.yaml") == [run_path(compose(["optim.lr=0.01", "seed=5"]))]


def test_a_tag_is_not_taken_for_swept_values(finished):
    assert begin("run.tag=a=b", finished) != folders("")

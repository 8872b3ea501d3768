import runpy
from pathlib import Path


def test_any_input_is_refused_with_a_message_or_survives_being_saved():
    check = runpy.run_path(str(Path(__file__).with_name("fuzz.py")))["check"]
    assert {check(seed) for seed in range(25)} == {True, False}

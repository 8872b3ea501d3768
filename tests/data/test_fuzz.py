import runpy
from pathlib import Path

import pytest

FUZZER = runpy.run_path(str(Path(__file__).with_name("fuzz.py")))


@pytest.mark.parametrize("trial", ["try_readers", "try_tasks"])
def test_sound_files_are_read_exactly_and_damaged_ones_give_no_traceback(trial):
    refused = sum(map(FUZZER[trial], range(300)))
    assert 100 < refused < 300  # Some damage is harmless, and the fuzzer is of no use if all of it is.

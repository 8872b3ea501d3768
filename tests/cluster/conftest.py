import os
from pathlib import Path

import pytest


@pytest.fixture
def stand_in(scratch, monkeypatch):
    """Puts a shell script first on the PATH, for a program that is missing here or has another version."""
    folder = Path("bin").resolve()
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def write(name, script):
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)

    return write


@pytest.fixture
def old_env(stand_in):
    """env as on RHEL 8 and Ubuntu 20.04."""
    stand_in(
        "env", '[[ $1 != --*-signal* ]] || { echo "env: unrecognized option $1"; exit 125; }\nexec /usr/bin/env "$@"'
    )

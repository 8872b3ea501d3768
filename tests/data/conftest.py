import pytest
from harness import compose
from loguru import logger

from codsworth.tools.prepare import prepare as prepare_command


@pytest.fixture
def prepare():
    """`codsworth prepare` in the test's own process, with byte tokens unless told otherwise. Returns its log."""

    def call(*overrides):
        lines = []
        sink = logger.add(lambda line: lines.append(line.record["message"]), level="INFO")
        try:
            prepare_command(compose(["data.tokenizer=bytes", *overrides]))
        finally:
            logger.remove(sink)
        return "\n".join(lines)

    return call

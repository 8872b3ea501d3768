"""What a finished run leaves: samples, a picture of its curves, and summary.json, which marks it as finished."""

from collections.abc import Callable

from loguru import logger

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import last_record
from codsworth.checkpoint.run_dir import RunDir
from codsworth.console import describe_scores, quoted
from codsworth.files import write_json
from codsworth.report.report import draw
from codsworth.report.results import read_result


class FinalReport:
    def __init__(self, folder: RunDir, parameters: int, sample: Callable[[], list[str]]) -> None:
        self._folder, self._parameters, self._sample = folder, parameters, sample

    def on_end(self, run: Run) -> None:
        last = last_record(self._folder.metrics) or {}
        if run.step < run.config.train.steps or "val_loss" not in last:  # A signal may cut the last evaluation short.
            return
        samples = self._sample()
        logger.info("Samples:\n" + "\n\n".join(map(quoted, samples)))
        curves = self._folder / "report.png"
        try:
            draw([self._folder], curves)
        except ModuleNotFoundError as error:  # A bare GPU image trains, and may have no matplotlib.
            logger.warning(f"No picture without {error.name}. `codsworth report` draws it on another machine.")
        totals = read_result(self._folder).totals() | {"parameters": self._parameters}
        write_json(self._folder / "summary.json", last | totals | {"samples": samples})
        lines = [f"Finished: {describe_scores(last)}", f"  model   {self._folder.checkpoints / 'latest'}"]
        logger.info("\n".join([*lines, f"  curves  {curves}"] if curves.exists() else lines))

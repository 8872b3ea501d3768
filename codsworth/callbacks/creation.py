"""The callbacks that a config asks for."""

from codsworth.callbacks.console import Console
from codsworth.callbacks.final_report import FinalReport
from codsworth.callbacks.flops import Flops
from codsworth.callbacks.interface import Callbacks
from codsworth.callbacks.layer_norms import LayerNorms
from codsworth.callbacks.metrics import MetricsFile
from codsworth.callbacks.tensorboard import TensorBoard
from codsworth.callbacks.tracing import Tracing
from codsworth.callbacks.utilization import Utilization
from codsworth.callbacks.wandb import Wandb
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.schema import Config
from codsworth.distributed.world import World
from codsworth.evaluation.scheduled import Evaluation
from codsworth.model.interface import LanguageModel, parameter_count
from codsworth.model.mode import ComputeMode
from codsworth.plugins import instantiate


def create_callbacks(
    config: Config, folder: RunDir, model: LanguageModel, mode: ComputeMode, evaluation: Evaluation, world: World
) -> Callbacks:
    measuring: list[object] = [Utilization(model.flops_per_token, mode, world)]
    if config.log.profile:
        measuring.append(Tracing(config.log.profile))
    if config.log.layer_norms:
        measuring.append(LayerNorms(model.get_blocks(), config.optim.clip))

    # By name, as the run's own name hashes them, so that the order in which they were typed changes nothing.
    own = {name: instantiate(f"callbacks.{name}", node) for name, node in sorted((config.callbacks or {}).items())}

    writing: list[object] = []
    if world.is_main:
        writing.append(Flops(model.flops_per_token, folder.metrics))
        writing += [MetricsFile(folder.metrics), Console(config.train.steps, config.log.every)]
        writing.append(FinalReport(folder, parameter_count(model), evaluation.samples))
        if config.log.tensorboard:
            writing.append(TensorBoard(folder))
        if config.wandb.mode != "disabled":
            writing.append(Wandb(folder))
    return Callbacks(measuring, own, writing)

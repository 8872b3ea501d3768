import copy
from types import SimpleNamespace

import torch
from harness import SMALL

from codsworth.config.compose import compose
from codsworth.model.loss import ModelWithLoss
from codsworth.model.mode import ComputeMode
from codsworth.model.transformer import Transformer
from codsworth.training.parallel import parallelize
from codsworth.tuning.plan import Plan


def objective_and_batch(*overrides):
    torch.manual_seed(0)
    return ModelWithLoss(Transformer(compose([*SMALL, *overrides]).model, 64), chunk=5), torch.randint(64, (2, 4, 9))


def test_a_parallelized_model_keeps_its_names_and_a_copy_runs_its_own_weights():
    objective, (inputs, _) = objective_and_batch()
    names, mode = list(objective.state_dict()), ComputeMode(torch.device("cpu"), compiled=True)
    parallelize(objective, mode, Plan(4, 1, 1, 5), compose([]).train, SimpleNamespace(world_size=1))
    assert list(objective.state_dict()) == names and not any("forward" in vars(one) for one in objective.modules())
    twin = copy.deepcopy(objective.model)
    with mode.eagerly():
        before = objective.model(inputs)
        for parameter in twin.get_blocks()[0].parameters():
            parameter.data.mul_(2)
        assert torch.equal(objective.model(inputs), before) and not torch.allclose(twin(inputs), before, atol=1e-3)


def test_a_forward_pass_leaves_the_gradients_alone():
    objective, (inputs, targets) = objective_and_batch()
    objective.backward(objective(inputs, targets), targets, 1.0)
    grads = [parameter.grad.clone() for parameter in objective.parameters()]
    objective(inputs, targets)
    with torch.no_grad():
        assert not objective(inputs, targets).last.requires_grad
        objective.row_losses(inputs, targets)
    assert all(torch.equal(parameter.grad, grad) for parameter, grad in zip(objective.parameters(), grads))

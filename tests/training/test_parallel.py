import copy
from types import SimpleNamespace

import torch
from harness import SMALL, compose
from models import fresh_model

from codsworth.model.loss import ModelWithLoss
from codsworth.training.parallel import DataParallel
from codsworth.tuning.hardware import ComputeMode
from codsworth.tuning.plan import Plan


def test_a_parallelized_model_keeps_its_names_and_a_copy_runs_its_own_weights():
    loaded, inputs = fresh_model(compose(SMALL).model), torch.arange(36).view(4, 9)
    model, names, mode = loaded.model, list(loaded.model.state_dict()), ComputeMode(torch.device("cpu"), compiled=True)
    DataParallel(loaded, mode, Plan(4, 1, 1, 5), compose([]).train, SimpleNamespace(world_size=1))
    assert list(model.state_dict()) == names and not any("forward" in vars(one) for one in model.modules())
    twin = copy.deepcopy(model)
    with mode.force_eager():
        before = model(inputs)
        for parameter in twin.get_blocks()[0].parameters():
            parameter.data.mul_(2)
        assert torch.equal(model(inputs), before) and not torch.allclose(twin(inputs), before, atol=1e-3)


def test_a_forward_pass_leaves_the_gradients_alone():
    module = ModelWithLoss(fresh_model(compose(SMALL).model).model, chunk=5)
    inputs, targets = torch.arange(72).view(2, 4, 9) % 64
    module.backward(module(inputs, targets), targets, 1.0)
    grads = [parameter.grad.clone() for parameter in module.parameters()]
    module(inputs, targets)
    with torch.no_grad():
        assert not module(inputs, targets).last.requires_grad
        module.sequence_losses(inputs, targets)
    assert all(torch.equal(parameter.grad, grad) for parameter, grad in zip(module.parameters(), grads))

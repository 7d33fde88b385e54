"""A small model and the plain training loop, for the wrappers' tests."""

import copy

import torch
from torch import nn

import fastcl

WRAPPERS = [fastcl.SI, fastcl.EWC]


def network(bias=True):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 8, bias), nn.Tanh(), nn.Linear(8, 3, bias))


def data(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(8, 4, generator=generator), torch.randn(8, 3, generator=generator)


def for_model(model, batch):
    return tuple(tensor.to(next(model.parameters())) for tensor in batch)


def step(model, optimizer, index=0):
    inputs, target = for_model(model, data(index))
    optimizer.zero_grad()
    loss = fastcl.nmse(model(inputs), target)
    loss.backward()
    optimizer.step()
    return loss


def consolidate(model, optimizer, batches=None):
    if isinstance(optimizer, fastcl.EWC):
        optimizer.consolidate(model, batches or [for_model(model, data(0))])
    else:
        optimizer.consolidate()


def two_tasks(model, optimizer):
    for index in range(6):
        if index == 3:
            consolidate(model, optimizer)
        step(model, optimizer, index)


def state_of(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

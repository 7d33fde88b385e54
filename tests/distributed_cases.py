"""Run by ``test_distributed.py`` in two gloo processes. Each case compares with one process."""

import copy
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from channels import QUICK, cell
from loops import WRAPPERS, consolidate, data, network, two_tasks
from scipy import stats
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fastcl
from fastcl import channel
from fastcl.channel.methods import METHODS, Replay
from fastcl.channel.options import Options


def model_with_an_empty_shard():
    return network().append(nn.PReLU())


def fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def summary(model, optimizer):
    parameters = list(model.parameters())
    return [
        *map(whole, parameters),
        *map(whole, map(optimizer.importance, parameters)),
        optimizer.penalty(),
    ]


def train(model, optimizer, steps):
    rank = distributed.get_rank()
    for index in steps:
        if index == 3:  # Unequal numbers of samples and of batches.
            parts = [slice(0, 1)] if rank else [slice(1, 4), slice(4, 8)]
            consolidate(model, optimizer, [tuple(t[part] for t in data(0)) for part in parts])
        inputs, target = (t[rank::2] for t in data(index))
        optimizer.zero_grad()
        fastcl.nmse(model(inputs), target).backward()
        optimizer.step()


def build(wrap, kind, spread=lambda model: model):
    model = spread(model_with_an_empty_shard())
    return model, wrap(kind(model.parameters(), 0.01), strength=5, max_grad_norm=0.2)


def agrees_with_one_process(spread):
    for wrap in WRAPPERS:
        for kind in (torch.optim.Adam, torch.optim.RMSprop):
            alone, together = build(wrap, kind), build(wrap, kind, spread)
            two_tasks(*alone)
            train(*together, range(6))
            torch.testing.assert_close(summary(*together), summary(*alone))


def case_ddp(directory):
    agrees_with_one_process(DistributedDataParallel)


def case_fsdp(directory):
    agrees_with_one_process(fsdp)
    model, optimizer = build(fastcl.SI, torch.optim.Adam, fsdp)
    train(model, optimizer, range(1))
    assert optimizer.importance(model[0].weight).to_local().shape == (4, 4)


def named(pair):
    return dict(zip(("model_state_dict", "optim_state_dict"), pair, strict=True))


def case_distributed_checkpoint(directory):
    variants = [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}]
    for wrap in WRAPPERS:
        for index, variant in enumerate(variants):
            options, path = StateDictOptions(**variant), directory / f"{wrap.__name__}{index}"
            unbroken, resumed = (build(wrap, torch.optim.Adam, fsdp) for _ in range(2))
            train(*unbroken, range(5))
            state = named(get_state_dict(*unbroken, options=options))
            if "full_state_dict" not in variant:
                dcp.save(state, checkpoint_id=path)
                state = named(get_state_dict(*resumed, options=options))
                dcp.load(state, checkpoint_id=path)
            state = copy.deepcopy(state)
            set_state_dict(*resumed, **state, options=options)
            for pair in (unbroken, resumed):
                train(*pair, (5, 3, 6))
            torch.testing.assert_close(
                summary(*resumed), summary(*unbroken), rtol=0, atol=0, msg=str(variant)
            )


def case_a_dummy_step_does_not_fix_the_anchor(directory):
    model, optimizer = build(fastcl.SI, torch.optim.Adam, fsdp)
    get_state_dict(model, optimizer)
    with torch.no_grad():
        start = model[0].weight.add_(1).clone()
    train(model, optimizer, range(1))
    assert torch.equal(whole(optimizer.state_dict()["state"][0]["fastcl"]["anchor"]), whole(start))


def case_every_method_runs(directory):
    cells = [cell(), cell(doppler=-0.1, seed=1)]
    original = channel.training.Training.finish

    def finish(self, report):
        weights = self.team.gather(self.learner.network.state_dict())
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        original(self, report)

    channel.training.Training.finish = finish
    for method in METHODS:
        out = directory / f"rank{distributed.get_rank()}" / method
        channel.run(cells, out=out, method=method, head="direct", device="cpu", **QUICK)
    channel.run(cells, out=out.with_name("guided"), device="cpu", **QUICK)


def case_each_rank_keeps_a_uniform_part_of_the_buffer(directory):
    method = Replay(Options(method="reservoir", buffer=4000))
    method.buffer.add(channel.team.current_team().part(torch.arange(100_000)))
    parts = channel.team.current_team().gather(method.buffer.tensors[0])
    kept = torch.cat(parts)
    assert len(kept.unique()) == 4000
    assert stats.chisquare((kept // 5000).bincount()).pvalue > 1e-3
    assert (parts[0] // 2 == parts[1] // 2).float().mean() < 0.1  # The ranks draw independently.


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    directory = Path(sys.argv[1])
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            try:
                case(directory)
            except Exception:
                (directory / name).write_text(traceback.format_exc())
                raise
            distributed.barrier()
            if distributed.get_rank() == 0:
                (directory / name).write_text("passed")
    distributed.destroy_process_group()

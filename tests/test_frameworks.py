"""Lightning, Accelerate, ``torch.compile`` and PyTorch's own optimizer cases."""

import copy

import pytest
import torch
from loops import WRAPPERS, consolidate, data, network, state_of, two_tasks

import fastcl

pytestmark = [pytest.mark.parametrize("wrap", WRAPPERS), pytest.mark.filterwarnings("ignore")]
both_paths = pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])


def plain_loop(wrap, kind):
    model = network()
    optimizer = wrap(kind(model.parameters(), 0.01), strength=5)
    two_tasks(model, optimizer)
    return state_of(model, optimizer)


@both_paths
def test_lightning_with_a_resume(wrap, kind, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch):
            if self.global_step == 3:
                consolidate(self.model, self.optimizers())
            inputs, target = data(self.global_step)
            return fastcl.nmse(self.model(inputs), target)

        def configure_optimizers(self):
            return wrap(kind(self.parameters(), 0.01), strength=5)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for epochs, checkpoint in ((2, None), (3, tmp_path / "saved")):
        module, trainer = Module(), lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(module, torch.utils.data.DataLoader([0, 1]), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "saved")
    torch.testing.assert_close(
        state_of(module.model, trainer.optimizers[0]), plain_loop(wrap, kind)
    )


@both_paths
def test_accelerate_with_accumulation_and_a_resume(wrap, kind, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    for steps in (range(4), range(4, 6)):
        accelerator, model = (
            accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
            network(),
        )
        wrapper = wrap(kind(model.parameters(), 0.01), strength=5)
        model, optimizer = accelerator.prepare(model, wrapper)
        if steps[0]:
            accelerator.load_state(tmp_path)
        for index in steps:
            if index == 3:
                consolidate(model, wrapper)
            for inputs, target in zip(*(t.chunk(2) for t in data(index)), strict=True):
                with accelerator.accumulate(model):
                    accelerator.backward(fastcl.nmse(model(inputs), target))
                    optimizer.step()
                    optimizer.zero_grad()
        accelerator.save_state(tmp_path)
    torch.testing.assert_close(state_of(model, wrapper), plain_loop(wrap, kind))
    with pytest.raises(TypeError, match="wrap with fastcl first"):
        wrap(optimizer)


def test_a_compiled_model_and_a_compiled_step(wrap):
    model = network()
    optimizer = wrap(torch.optim.Adam(model.parameters(), 0.01), strength=5)
    optimizer.step = torch.compile(optimizer.step)
    two_tasks(torch.compile(model), optimizer)
    torch.testing.assert_close(state_of(model, optimizer), plain_loop(wrap, torch.optim.Adam))


def test_pytorch_s_own_optimizer_cases(wrap):
    """Each configuration follows the bare optimizer on the explicitly penalised gradient."""
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # The import would freeze torch's flags.
        from torch.testing._internal.common_optimizers import optim_db

    cases = [(info, case) for info in optim_db for case in info.optim_inputs_func(device="cpu")]
    assert len(cases) > 90
    for info, case in cases:
        if info.only_supports_sparse_grads or info.step_requires_closure:
            continue  # The contract's tests cover these.
        model = network(bias=False).double()
        bare_model = copy.deepcopy(model)
        ours, bare = (
            info.optim_cls(m.parameters(), **copy.deepcopy(case.kwargs))
            for m in (model, bare_model)
        )
        optimizer = wrap(ours, strength=3)
        pull = (6 if wrap is fastcl.SI else 3) * (-1 if case.kwargs.get("maximize") else 1)
        anchors = copy.deepcopy(list(model.parameters()))
        for index in range(6):
            if index == 3:
                consolidate(model, optimizer)
                anchors = copy.deepcopy(list(model.parameters()))
            for p, q, anchor in zip(
                model.parameters(), bare_model.parameters(), anchors, strict=True
            ):
                p.grad = torch.randn_like(p)
                q.grad = (p.grad + pull * optimizer.importance(p) * (q - anchor)).detach()
            optimizer.step()
            bare.step()
        assert optimizer.penalty() > 0
        label = f"{info.optim_cls.__name__}, {case.desc}"
        torch.testing.assert_close(model.state_dict(), bare_model.state_dict(), msg=label)

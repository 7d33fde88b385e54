"""``export``: a predictor as one file that runs without fastcl."""

import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcl import checks
from fastcl.channel import storage
from fastcl.channel.display import Display
from fastcl.channel.predictor import Predictor
from fastcl.channel.training import Directory
from fastcl.channel.writers import checked_target

TOLERANCE = 1e-3  # Of each sample's norm: −60 dB.


class _WithScaling(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.network, self.predictor = predictor.network, predictor

    def forward(self, history: Tensor) -> Tensor:
        return self.predictor(history)


def export(
    run: Directory,
    *,
    out: Directory | None = None,
    blocks: int | None = None,
    antennas: tuple[int, int] | None = None,
    model: Any = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Path:
    """Writes ONNX, or for the guided head a ``torch.export`` program, once it has checked it.

    The file maps float32 ``history``, ``[batch, window, block, tx, rx, 2]`` in the channels' own
    units with the real part first, to ``future``, with the horizon in place of the window. The
    batch size is free.

    Args:
        blocks: The blocks in a history; by default, as in the first training cell.
        antennas: ``(tx, rx)``, likewise. Only the guided head can change them.
    """
    predictor, display = Predictor.load(run, model=model), Display(quiet)
    built = predictor.architecture
    ending = ".pt2" if predictor.all_blocks else ".onnx"
    if predictor.all_blocks:
        display.say("ONNX has no eigendecomposition, so the guided head exports with torch.export")
    target = checked_target(
        Path(run) / f"predictor{ending}" if out is None else out, overwrite, (ending,)
    )
    tx, rx = antennas or (built.tx, built.rx)
    sizes = {"blocks": built.blocks if blocks is None else blocks, "tx": tx, "rx": rx}
    shape = (built.window, *(checks.integer(name, size, 1, 4096) for name, size in sizes.items()))
    trials = [_plausible_history(batch, shape) for batch in (3, 1, 8)]
    expected = [torch.view_as_real(predictor.predict(history)) for history in trials]
    trials = list(map(torch.view_as_real, trials))
    contents = _serialised(_WithScaling(predictor).eval(), trials[0], ending)
    worst = max(
        float(
            (
                (found - right).double().flatten(1).norm(dim=1)
                / right.double().flatten(1).norm(dim=1)
            )
            .max()
            .nan_to_num(1)
        )
        for found, right in zip(_replayed(contents, trials, ending), expected, strict=True)
    )
    if worst > TOLERANCE:
        raise ValueError(
            f"the exported model is off by {worst:.1e} of its output, so nothing was written"
        )
    with storage.atomic(target) as file:
        file.write(contents)
    runtime = "torch.export.load" if predictor.all_blocks else "onnxruntime"
    display.say(
        f"Wrote {target} for [batch, {', '.join(map(str, shape))}, 2]; "
        f"{runtime} agrees to {worst:.0e}"
    )
    return target


def _plausible_history(batch: int, shape: tuple[int, ...]) -> Tensor:
    """A few rays and some noise, at gains from 1e-12 to 1."""
    generator = torch.Generator().manual_seed(batch)
    rays = torch.randn(batch, 4, *shape[1:], dtype=torch.complex64, generator=generator)
    turns = torch.rand(batch, 1, 4, generator=generator) * torch.arange(shape[0])[:, None] / 5
    history = torch.einsum("ntp,npbxr->ntbxr", torch.exp(2j * torch.pi * turns), rays)
    history = history + 0.2 * torch.randn(history.shape, dtype=history.dtype, generator=generator)
    return (history * torch.logspace(-12, 0, batch).view(-1, 1, 1, 1, 1)).contiguous()


def _serialised(module: nn.Module, example: Tensor, ending: str) -> bytes:
    free = ({0: torch.export.Dim("batch")},)
    # The exporters talk at length about their own internals; the check afterwards is what counts.
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            if ending == ".onnx":
                program: Any = torch.onnx.export(
                    module, (example,), output_names=["future"], dynamic_shapes=free, verbose=False
                )
                return program.model_proto.SerializeToString()
            file = io.BytesIO()
            torch.export.save(
                torch.export.export(
                    module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
                ),
                file,
            )
            return file.getvalue()
    finally:
        logging.disable(level)


def _replayed(contents: bytes, trials: list[Tensor], ending: str) -> list[Tensor]:
    if ending == ".pt2":
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return list(map(torch.export.load(io.BytesIO(contents)).module(), trials))
    import onnxruntime

    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(session.run(None, {"history": trial.numpy()})[0]) for trial in trials]

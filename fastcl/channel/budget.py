"""Plans a run's memory before it starts, and picks the micro-batch that fits."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fastcl import fisher_diagonal, nmse
from fastcl.channel.footprint import Footprint
from fastcl.channel.learner import Runner
from fastcl.channel.methods import Distillation, ElasticWeights, Method, Replay, trait
from fastcl.channel.options import Options
from fastcl.channel.resources import available_memory, size
from fastcl.channel.team import current_team
from fastcl.channel.trace import Trace
from fastcl.channel.windows import Windows

DEFAULT_BUDGET = 24e9
# For what operations allocate inside themselves, which the footprints cannot see.
MARGIN, GPU_WORKSPACES = 1.1, 100e6
# With fewer samples a thread, the kernels' working memory still grows with the batch.
PROBE_SAMPLES_PER_THREAD = 32
LEDGER_BYTES_PER_SLOT = 52


@dataclass
class Plan:
    """Bytes of tensors on the training device, and the samples that the model takes at once."""

    parts: dict[str, int]
    micro_batch: int
    scoring_batch: int
    budget: float

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def describe(self) -> str:
        return ", ".join(f"{name} {size(count)}" for name, count in self.parts.items() if count)

    def require_fit(self) -> None:
        if self.total > self.budget:
            raise MemoryError(
                f"this job needs at least {size(self.total)} ({self.describe()}), and the memory "
                f"budget is {size(self.budget)}"
            )


def budget_for(options: Options, device: torch.device, traces: Sequence[Trace]) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = torch.cuda.mem_get_info(device)[0] + cached
    else:
        room = available_memory() // current_team().size + _data_bytes(traces)
    return min(
        DEFAULT_BUDGET if options.memory_budget is None else 1e9 * options.memory_budget, room
    )


def plan_state(
    build: Callable[[], nn.Module],
    method: Method,
    options: Options,
    traces: Sequence[Trace],
    snapshot: Sequence[int],
    budget: float,
) -> Plan:
    """All but the activations. Nothing is allocated, so a hopeless job is refused at once."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        weights = sum(parameter.nbytes for parameter in build().parameters())
    sample = 4 * (options.window + options.horizon) * math.prod(snapshot)
    team, replays = current_team(), isinstance(method, Replay)
    slots = team.share(options.buffer) if replays else 0
    # Replay and joint training hold a batch's parts and their concatenation.
    copies = 1 + (team.size > 1) + trait(method, "revisits_cells") + 2 * replays
    parts = {
        "data": _data_bytes(traces),
        "model": weights * (2 if team.size > 1 else 1),  # DDP has its own gradient buckets.
        "optimizer": 2 * weights,
        "method": trait(method, "kept_copies") * weights + slots * (sample + LEDGER_BYTES_PER_SLOT),
        "batch": copies * options.batch * sample,
        "activations and gradients": weights,
    }
    return Plan(parts, 0, 0, budget)


def plan_activations(
    plan: Plan, network: nn.Module, method: Method, options: Options, cell: Windows
) -> None:
    """Completes the plan, by measuring the network on a few samples."""
    weights = plan.parts.pop("activations and gradients")
    model = Runner(network, options.precision, 2**31)
    on_gpu = next(model.parameters()).is_cuda
    samples = math.ceil(current_team().share(options.batch) * (1 + trait(method, "extra_samples")))
    room = plan.budget - plan.total

    @functools.cache
    def batch(count: int) -> tuple[torch.Tensor, ...]:
        return tuple(
            part.expand(count, *part.shape[1:]).contiguous() for part in cell.cut(0, 1, 0.0)
        )

    def train(count: int) -> None:
        prediction = model.train()(batch(count)[0])
        if isinstance(method, Distillation):  # The teacher runs while the activations are held.
            infer(count)
        nmse(prediction, batch(count)[1]).backward()
        model.zero_grad()

    def infer(count: int) -> None:
        with torch.no_grad():
            model.eval()(batch(count)[0].clone())

    def measure(call: Callable[[int], object], probe: int) -> Callable[[int], int]:
        histories = batch(probe)[0], batch(2 * probe)[0]
        buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
        with torch.random.fork_rng():
            footprints = [Footprint(call, probe)]
            if call is train and options.head == "guided":  # A value's sign picks its path.
                for history in histories:
                    history.neg_()
                footprints.append(Footprint(call, probe))
        for buffer, values in buffers:
            buffer.copy_(values)
        return lambda count: max(footprint(count) for footprint in footprints)

    # Kernels change with size, so the larger probe is the truer one, where there is room for it.
    probe = min(PROBE_SAMPLES_PER_THREAD * torch.get_num_threads(), max(samples // 2, 1))
    training = measure(train, 1)
    if training(2 * probe) <= room:
        training = measure(train, probe)
    else:
        probe = 1
    inference, hand_over = measure(infer, probe), training
    if isinstance(method, ElasticWeights):
        hand_over = measure(lambda count: fisher_diagonal(model, [batch(count)]), probe)

    def needed(count: int) -> int:
        step = training(count) + (weights if count < samples else 0)  # Gradients add up.
        return int(MARGIN * max(step, hand_over(count)) + (GPU_WORKSPACES if on_gpu else 0))

    fitting = (
        samples if needed(samples) <= room else bisect.bisect(range(1, samples), room, key=needed)
    )
    plan.micro_batch = math.ceil(samples / math.ceil(samples / max(fitting, 1)))
    peak = plan.parts["activations and gradients"] = needed(plan.micro_batch)
    plan.scoring_batch = max(bisect.bisect(range(1, 1025), peak / MARGIN**2, key=inference), 1)
    batch.cache_clear()


def _data_bytes(traces: Sequence[Trace]) -> int:
    """The channels, and an index for each window."""
    return sum(trace.h.nbytes + 8 * trace.valid.numel() for trace in traces)

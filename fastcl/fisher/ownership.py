"""Proves which sample's loss each element of a tensor can affect.

The answer for a tensor is its *run*: in row-major order, element ``i`` affects the loss of sample
``i // run % samples`` and no other. That covers batch-first and time-first layouts, and anything
folded into the batch. Runs are carried from the loss towards the inputs through operations that
are known to keep samples apart. Behind any other operation they are found by a probe.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastcl.fisher.graph import Edge, Graph, Node, axes_of, kind, shape_of
from fastcl.ops import nmse, recurrence

Shape = tuple[int, ...]
# (node, which input, an axis of the output, the output's rank, the input's) -> the input's axis.
Rule = Callable[[Node, int, int, int, int], int | None]

RESHAPES = frozenset(
    "View UnsafeView ReshapeAlias Unsqueeze Squeeze Squeeze1 Squeeze2 Alias Clone ToCopy".split()
)


def _aligned(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int:
    return axis - rank + input_rank


def _off_its_axis(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int | None:
    return None if axis in axes_of(node._saved_dim, rank) else axis


def _reduced(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int | None:
    gone = axes_of(node._saved_dim, input_rank)
    if rank == input_rank:
        return None if axis in gone else axis
    return [kept for kept in range(input_rank) if kept not in gone][axis]


def _stacked(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int | None:
    (new,) = axes_of(node._saved_dim, rank)
    return None if axis == new else axis - (axis > new)


def _permuted(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int:
    return permutation(node, rank)[axis]


def _product(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int | None:
    operand = position - len(node.next_functions) + 2
    if operand < 0:
        return _aligned(node, position, axis, rank, input_rank)
    return axis if axis < rank - 2 or axis == rank - 2 + operand else None


def _leading(inputs: int, trailing: int = 1) -> Rule:
    """Axis 0 of the first ``inputs`` inputs is a batch, if ``trailing`` axes follow it."""
    return lambda node, position, axis, rank, input_rank: (
        0 if position < inputs and axis == 0 and input_rank > trailing else None
    )


def _layer_norm(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int | None:
    return axis if position == 0 and axis < rank - len(node._saved_normalized_shape) else None


def _batch_norm(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int | None:
    return axis if position == 0 and not node._saved_training else None


def _padded(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int | None:
    return None if any(node._saved_pad[2 * (rank - 1 - axis) :][:2]) else axis


def _flipped(node: Node, position: int, axis: int, rank: int, input_rank: int) -> int | None:
    return None if axis in axes_of(node._saved_dims, rank) else axis


_ELEMENTWISE = """Add Add1 Sub Sub1 Rsub1 Mul Mul1 Div Div1 Neg Abs Pow Pow1 Sqrt Rsqrt Exp Log
    Log1P Sin Cos Tanh Sigmoid Relu LeakyRelu LeakyRelu1 Elu Elu1 Gelu Silu Mish Softplus
    Hardtanh Hardswish Hardsigmoid Clamp1 ClampMin Maximum Minimum Where MaskedFill
    Conj Expand Reciprocal MseLoss SmoothL1Loss HuberLoss BinaryCrossEntropyWithLogits"""
_ATTENTION = """ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention
    ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention"""
_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in (
        (_ELEMENTWISE, _aligned),
        ("Softmax SafeSoftmax LogSoftmax Cumsum Glu Cat Slice", _off_its_axis),
        ("Split SplitWithSizes UnsafeSplit", _off_its_axis),
        ("Sum1 Mean1 Amax Max Logsumexp Select Unbind", _reduced),
        ("ViewAsReal ViewAsComplex", lambda node, position, axis, *_: axis),
        ("Stack", _stacked),
        ("T Transpose Permute", _permuted),
        ("Mm Addmm Bmm Baddbmm", _product),
        ("Convolution NativeGroupNorm NllLoss NllLoss2D", _leading(1)),
        ("MaxPool2DWithIndices AvgPool2D AdaptiveAvgPool2D", _leading(1, trailing=2)),
        (_ATTENTION, _leading(3, trailing=2)),
        ("NativeLayerNorm", _layer_norm),
        ("NativeBatchNorm CudnnBatchNorm", _batch_norm),
        ("ConstantPadNd", _padded),
        ("Flip", _flipped),
    )
    for name in names.split()
}
_OUR_RULES: dict[type, Rule] = {
    nmse.CppNmse: _leading(2, trailing=0),
    nmse.TritonNmse: _leading(2, trailing=0),
    # Its weights are inputs too, and are told apart by their place among the tensors given.
    recurrence.Recurrence: lambda node, position, axis, *_: (
        0 if axis == 0 and position < node.sequence_inputs else None
    ),
}


def permutation(node: Node, rank: int) -> list[int]:
    """For each axis of a T, Transpose or Permute node's output, its input's."""
    if kind(node) == "Permute":
        return axes_of(node._saved_dims, rank)
    order = list(range(rank))
    if kind(node) == "T" or rank == 0:
        return order[::-1]
    one, other = axes_of((node._saved_dim0, node._saved_dim1), rank)
    order[one], order[other] = other, one
    return order


def locate(shape: Shape, run: int, samples: int) -> tuple[int, int] | None:
    """The one axis along which the sample changes, and how many of its indices make a run."""
    stride = 1
    for axis in reversed(range(len(shape))):
        if run % stride == 0 and shape[axis] % (run // stride * samples) == 0:
            return axis, run // stride
        stride *= shape[axis]
        if not 0 < stride <= run:
            return None
    return None


def possible_runs(shape: Shape, samples: int) -> Iterator[int]:
    for axis, size in enumerate(shape):
        folded = size // samples if size % samples == 0 else 0
        for indices in range(folded, 0, -1):
            if folded % indices == 0:
                yield indices * math.prod(shape[axis + 1 :])


def prove_runs(graph: Graph, samples: int) -> dict[Edge, int | None]:
    """Each tensor's run, or None where no rule gives one."""
    runs: dict[Edge, int | None] = {graph.root: 1}
    outputs: dict[Node, list[Edge]] = {graph.root[0]: [graph.root]}
    for node in graph.order:
        name = kind(node)
        rule = _RULES.get(name) if name else _OUR_RULES.get(node._forward_cls)
        for output in outputs[node]:
            shape: Shape = ()
            run, place = runs[output], None
            if run is not None and rule is not None:
                shape = shape_of(output)
                place = locate(shape, run, samples)
            for position, edge in enumerate(graph.inputs[node]):
                if edge[0] is None:
                    continue
                carried = run if name in RESHAPES else None
                if place is not None and rule is not None:
                    carried = _carry(rule, node, position, shape, place, shape_of(edge))
                if edge not in runs:
                    outputs.setdefault(edge[0], []).append(edge)
                runs[edge] = carried if runs.get(edge, carried) == carried else None
    return runs


def _carry(
    rule: Rule, node: Node, position: int, shape: Shape, place: tuple[int, int], source: Shape
) -> int | None:
    axis = rule(node, position, place[0], len(shape), len(source))
    if axis is None or not 0 <= axis < len(source) or source[axis] != shape[place[0]]:
        return None
    return place[1] * math.prod(source[axis + 1 :])


def probe_weights(losses: Tensor) -> Tensor:
    """Signed powers of two, which scale a sample's gradients without changing their rounding."""
    generator = torch.Generator().manual_seed(len(losses))
    codes = torch.randperm(len(losses), generator=generator) % 80
    return (torch.exp2(codes // 2.0) * (1 - codes % 2 * 2)).to(losses)


def probed_run(gradient: Tensor, probed: Tensor, weights: Tensor) -> int | None:
    """The run under which weighting the losses weighted ``gradient`` as it would have to."""
    for run in possible_runs(tuple(gradient.shape), len(weights)):
        plain, weighted = (t.reshape(-1, len(weights), run) for t in (gradient, probed))
        error = (weighted / weights[:, None] - plain).abs().amax((0, 2))
        # The slack is for kernels that add in no fixed order.
        if (error <= 1e-5 * plain.abs().amax((0, 2)) + 1e-30).all():
            return run
    return None

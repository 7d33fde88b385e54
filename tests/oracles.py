"""The methods as the textbooks give them, written with no code of the package."""

import copy

import torch


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def wide(tensor):
    return real(tensor.detach()).to(torch.promote_types(real(tensor).dtype, torch.float32)).clone()


class PlainSI:
    def __init__(self, inner, strength=0.6, damping=0.1, max_grad_norm=None):
        self.inner, self.strength, self.damping = inner, strength, damping
        self.limit = max_grad_norm
        self.omega, self.anchor, self.path = {}, {}, {}

    def pull(self, p):
        return 2 * self.strength * self.omega[p] * (wide(p) - self.anchor[p])

    @torch.no_grad()
    def step(self):
        signs = {
            p: -1 if group.get("maximize") else 1
            for group in self.inner.param_groups
            for p in group["params"]
            if p.grad is not None
        }
        before = {p: wide(p) for p in signs}
        for p in signs.keys() - self.anchor.keys():
            self.anchor[p], self.omega[p], self.path[p] = wide(p), 0 * wide(p), 0 * wide(p)
        data = {p: sign * wide(p.grad) for p, sign in signs.items()}
        total = {p: data[p] + self.pull(p) for p in signs}
        norm = sum(float(g.square().sum()) for g in total.values()) ** 0.5
        clip = min(1, self.limit / (norm + 1e-6)) if self.limit else 1
        for p, sign in signs.items():
            g = sign * clip * total[p]
            p.grad = (torch.view_as_complex(g.contiguous()) if p.is_complex() else g).to(p.dtype)
        self.inner.step()
        for p in signs:
            self.path[p] -= (data[p] * (wide(p) - before[p])).nan_to_num(0, 0, 0)

    def consolidate(self):
        for p in self.anchor:
            distance = wide(p) - self.anchor[p]
            self.omega[p] += self.path[p].clamp(min=0) / (distance**2 + self.damping)
            self.anchor[p], self.path[p] = wide(p), 0 * self.path[p]

    def importance(self, p):
        return (
            torch.view_as_complex(self.omega[p].contiguous()) if p.is_complex() else self.omega[p]
        )

    def penalty(self):
        return sum((self.pull(p) * (wide(p) - self.anchor[p])).sum() / 2 for p in self.anchor)


def fisher_by_loop(model, batches, loss_fn=None):
    """One float64 backward pass for each sample, taken alone."""

    def double(t):
        return (
            t.to(torch.promote_types(t.dtype, torch.float64)) if real(t).is_floating_point() else t
        )

    def nmse(prediction, target):
        return (prediction - target).abs().square().sum() / target.abs().square().sum()

    model = copy.deepcopy(model).cpu().eval()._apply(double)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    totals, count = {name: torch.zeros_like(p) for name, p in named.items()}, 0
    for inputs, target in batches:
        for n in range(len(target)):
            parts = inputs if isinstance(inputs, tuple) else (inputs,)
            prediction = model(*(double(part[n : n + 1].cpu()) for part in parts))
            model.zero_grad()
            (loss_fn or nmse)(prediction, double(target[n : n + 1].cpu())).sum().backward()
            for name, p in named.items():
                if p.grad is not None:
                    real(totals[name]).add_(real(p.grad.to_dense()).square())
            count += 1
    return {name: total / count for name, total in totals.items()}

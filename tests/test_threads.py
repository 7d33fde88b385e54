from concurrent.futures import ThreadPoolExecutor

import torch

import fastcl

FILTERS = fastcl.nn.LearnedWiener(16, 1, 8)


def work(seed):
    """Every C++ kernel, at sizes that start their own threads."""
    generator = torch.Generator().manual_seed(seed)
    model = fastcl.nn.GRU(32, 40 + seed, batch_first=True)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.1, generator=generator)
    series = torch.randn(50, 2, 16, dtype=torch.complex64, generator=generator)
    sampler = fastcl.WindowSampler(series, torch.arange(30), 8, 1, seed)
    optimizer, buffer = (
        fastcl.SI(torch.optim.Adam(model.parameters())),
        fastcl.ReplayBuffer(99, seed=seed),
    )
    for _ in range(5):
        inputs = sampler.draw(128, 10.0)[0].flatten(2)
        output = model(inputs)[0]
        errors = fastcl.nmse(output, torch.ones_like(output), "none")
        optimizer.zero_grad()
        errors.mean().backward()
        optimizer.step()
        optimizer.consolidate()
        buffer.add(inputs, loss=errors)
    fisher = fastcl.fisher_diagonal(
        model, [(inputs, inputs)], lambda found, _: found[0].sum((1, 2))
    )
    with torch.no_grad():
        last = fastcl.nn.Inference([model])(inputs)
        guesses = torch.zeros(50, 1, 2, 64), torch.zeros(50, 1, 1, 1)
        filtered = FILTERS(series[:, None], *guesses, last[:50, :8])
    return (
        filtered,
        fisher,
        buffer.tensors,
        fastcl.toeplitz_solve(torch.eye(1, 16).expand(50, -1) + 0j, series),
    )


def test_kernels_in_several_python_threads_do_not_disturb_each_other():
    expected = list(map(work, range(4)))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, range(4))), expected)

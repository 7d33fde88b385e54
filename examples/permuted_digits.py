"""Five tasks of scikit-learn's digits, each with its pixels shuffled in a new way."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import fastcl


def accuracy_on_all_tasks(method: str) -> float:
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    train, test = torch.randperm(len(images)).split([1400, len(images) - 1400])
    tasks = [images[:, torch.randperm(64)] for _ in range(5)]
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    loss_fn = nn.CrossEntropyLoss(reduction="none")

    optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    if method == "SI":
        optimizer = fastcl.SI(optimizer, strength=1.0)
    elif method == "EWC":
        optimizer = fastcl.EWC(optimizer, strength=50.0)

    for inputs in tasks:
        for batch in train[torch.randint(len(train), (400, 64))]:
            optimizer.zero_grad()
            loss_fn(model(inputs[batch]), labels[batch]).mean().backward()
            optimizer.step()
        if isinstance(optimizer, fastcl.SI):
            optimizer.consolidate()
        elif isinstance(optimizer, fastcl.EWC):
            optimizer.consolidate(model, [(inputs[train], labels[train])], loss_fn)
    hits = [model(inputs[test]).argmax(1) == labels[test] for inputs in tasks]
    return torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    for name in ("fine-tuning", "SI", "EWC"):
        print(f"{name}: {accuracy_on_all_tasks(name):.1%}")

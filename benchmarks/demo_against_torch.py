"""Times the demo's training, compiling included, and the same training in PyTorch.

python benchmarks/demo_against_torch.py
"""

import time

import torch
from torch import nn

import weftgrad
from weftgrad.cli import demo


def in_torch():
    images, labels, _, _ = (torch.tensor(t.numpy()) for t in weftgrad.nn.datasets.digits())
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 4 * 4, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    start = time.perf_counter()
    for _ in range(demo.STEPS):
        batch = torch.randint(len(images), (demo.BATCH,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch] / 16), labels[batch].long())
        loss.backward()
        optimizer.step()
        loss.item()
    return time.perf_counter() - start


def in_weftgrad():
    start = time.perf_counter()
    with weftgrad.Context(CACHELEVEL=0):
        demo.main()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(f"weftgrad {in_weftgrad():.1f} s, torch {in_torch():.1f} s")

"""Trains a convolutional network to tell ten kinds of clothes apart.

    python examples/train_fashion_mnist.py [--folder /usr/share/datasets/fashion-mnist]

Fashion-MNIST is by H. Xiao, K. Rasul and R. Vollgraf, of Zalando, under the MIT licence.
"""

import argparse
import sys

from weftgrad import Context, Tensor, TinyJit, nn
from weftgrad.errors import WeftgradError
from weftgrad.helpers import trange

BATCH = 128


class Block:
    """Halves the height and the width."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x)).relu().max_pool2d(2)


class Network:
    def __init__(self) -> None:
        self.blocks = [Block(1, 32), Block(32, 64)]
        self.hidden = nn.Linear(64 * 7 * 7, 128)
        self.classifier = nn.Linear(128, 10)

    def __call__(self, images: Tensor) -> Tensor:
        x = (images / 255).sequential(self.blocks).flatten(1)
        return self.classifier(self.hidden(x).relu().dropout(0.25))


def main(folder: str | None, steps: int) -> None:
    Tensor.manual_seed(0)
    images, labels, test_images, test_labels = nn.datasets.mnist(fashion=True, folder=folder)
    model = Network()
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model))
    schedule = nn.schedules.OneCycleLR(optimizer, max_lr=0.003, total_steps=steps)

    @TinyJit
    @Context(TRAINING=1)
    def step() -> Tensor:
        batch = Tensor.randint(BATCH, high=len(images))
        optimizer.zero_grad()
        loss = model(images[batch]).sparse_categorical_crossentropy(labels[batch]).backward()
        optimizer.step()
        schedule.step()
        return loss

    for _ in (progress := trange(steps, desc="training")):
        progress.set_postfix_str(f"loss {step().item():.3f}", refresh=False)

    # In parts, since the first layer's output for all the images would take a gigabyte.
    parts = zip(test_images.split(500), test_labels.split(500), strict=True)
    correct = sum((model(x).argmax(axis=1) == y).sum().item() for x, y in parts)
    print(f"test accuracy: {correct / len(test_labels):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="where the data set is, if it is not to be downloaded")
    parser.add_argument("--steps", type=int, default=1500)
    try:
        main(**vars(parser.parse_args()))
    except (WeftgradError, OSError, ValueError) as error:
        sys.exit(str(error))

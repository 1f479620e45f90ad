"""Trains a small convolutional network to read handwritten digits. `weftgrad demo` runs this."""

from weftgrad import Context, Tensor, TinyJit, nn
from weftgrad.helpers import trange

STEPS = 600
BATCH = 64


class Network:
    def __init__(self) -> None:
        self.conv1 = nn.Conv2d(1, 32, 3, padding=1)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        self.norm = nn.BatchNorm(64)
        self.classifier = nn.Linear(64 * 4 * 4, 10)

    def __call__(self, images: Tensor) -> Tensor:
        x = self.conv1(images / 16).relu()
        x = self.norm(self.conv2(x)).relu().max_pool2d(2)
        return self.classifier(x.flatten(1).dropout(0.25))


def main() -> None:
    Tensor.manual_seed(0)
    images, labels, test_images, test_labels = nn.datasets.digits()
    model = Network()
    optimizer = nn.optim.Adam(nn.state.get_parameters(model), lr=0.002)

    # Nothing in here computes at once. The whole step, from drawing the batch to updating the
    # weights, is compiled into one plan, which later calls replay without running Python.
    @TinyJit
    @Context(TRAINING=1)
    def step() -> Tensor:
        batch = Tensor.randint(BATCH, high=len(images))
        optimizer.zero_grad()
        loss = model(images[batch]).sparse_categorical_crossentropy(labels[batch]).backward()
        optimizer.step()
        return loss

    for _ in (progress := trange(STEPS, desc="training")):
        progress.set_postfix_str(f"loss {step().item():.3f}", refresh=False)

    accuracy = (model(test_images).argmax(axis=1) == test_labels).mean().item()
    print(f"test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()

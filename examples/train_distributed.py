"""Trains a network on handwritten digits in several processes, each on its part of every batch.

pip install 'weftgrad[distributed]'
mpiexec -n 2 python examples/train_distributed.py
"""

from weftgrad import Context, Device, Tensor, TinyJit, distributed, nn

STEPS = 300
BATCH = 120


def main() -> None:
    rank, size = distributed.rank(), distributed.world_size()
    if BATCH % size:
        raise SystemExit(f"{size} processes cannot share a batch of {BATCH} evenly")
    if Device.DEFAULT == "CUDA":
        Device.DEFAULT = f"CUDA:{distributed.local_rank()}"

    images, labels, test_images, test_labels = nn.datasets.digits()
    Tensor.manual_seed(rank)
    layers = [nn.Conv2d(1, 16, 3), Tensor.relu, lambda x: x.flatten(1), nn.Linear(16 * 6 * 6, 10)]
    weights = nn.state.get_parameters(layers)
    for weight in weights:
        distributed.broadcast(weight)  # All start from the weights of rank 0,
    Tensor.manual_seed(0)  # and draw the same batches.
    optimizer = nn.optim.Adam(weights, lr=0.005)

    @TinyJit
    @Context(TRAINING=1)
    def step() -> Tensor:
        mine = Tensor.randint(BATCH, high=len(images))[rank::size]
        optimizer.zero_grad()
        logits = (images[mine] / 16).sequential(layers)
        loss = logits.sparse_categorical_crossentropy(labels[mine]).backward()
        distributed.average_gradients(weights)
        optimizer.step()
        return distributed.all_reduce(loss) / size

    for number in range(STEPS):
        loss = step()
        if rank == 0 and number % 50 == 0:
            print(f"step {number:3}: loss {loss.item():.4f}")
    if rank == 0:
        guesses = (test_images / 16).sequential(layers).argmax(axis=1)
        print(f"test accuracy: {(guesses == test_labels).mean().item():.1%}")


if __name__ == "__main__":
    main()

"""Two networks that are slow to compile, since nearly every layer has sizes of its own."""

from weftgrad import Tensor, nn

# Expansion, channels, blocks, stride and kernel size of each of EfficientNet-B0's stages.
STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


class NormedConv:
    def __init__(self, inputs, outputs, size=1, stride=1, groups=1):
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm(outputs)

    def __call__(self, x):
        return self.norm(self.conv(x))


class InvertedBottleneck:
    def __init__(self, inputs, outputs, expansion, size, stride):
        wide = inputs * expansion
        self.expand = NormedConv(inputs, wide) if expansion > 1 else None
        self.depthwise = NormedConv(wide, wide, size, stride, groups=wide)
        self.squeeze, self.excite = nn.Conv2d(wide, inputs // 4, 1), nn.Conv2d(inputs // 4, wide, 1)
        self.project = NormedConv(wide, outputs)

    def __call__(self, x):
        y = self.depthwise(self.expand(x).silu() if self.expand else x).silu()
        gate = self.excite(self.squeeze(y.mean((2, 3), keepdim=True)).silu()).sigmoid()
        y = self.project(y * gate)
        return x + y if x.shape == y.shape else y


class EfficientNetB0:
    def __init__(self):
        self.stem, self.blocks, inputs = NormedConv(3, 32, 3, 2), [], 32
        for expansion, outputs, count, stride, size in STAGES:
            for i in range(count):
                block = InvertedBottleneck(inputs, outputs, expansion, size, 1 if i else stride)
                self.blocks.append(block)
                inputs = outputs
        self.head, self.classifier = NormedConv(inputs, 1280), nn.Linear(1280, 1000)

    def __call__(self, x):
        x = self.stem(x).silu().sequential(self.blocks)
        return self.classifier(self.head(x).silu().mean((2, 3)))


class Widening:
    """Convolutions of 3 x 3, each with one channel more than the last."""

    def __init__(self, layers=120):
        self.layers = [nn.Conv2d(16 + i, 17 + i, 3, padding=1) for i in range(layers)]

    def __call__(self, x: Tensor):
        for layer in self.layers:
            x = layer(x).relu()
        return x

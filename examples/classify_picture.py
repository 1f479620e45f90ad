"""Says what is in a picture, with ResNet-18. It needs huggingface_hub and pillow.

    python examples/classify_picture.py photo.jpg

The network is by K. He, X. Zhang, S. Ren and J. Sun. The weights are timm's, from "ResNet strikes
back" by R. Wightman, H. Touvron and H. Jégou, and were trained on ImageNet.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from weftgrad import Tensor, nn
from weftgrad.errors import WeftgradError

WEIGHTS = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # It has the same classes, and unlike timm's it names them.
# How the weights expect a picture: its shorter side scaled to 235, and the middle cut out.
SCALED, CROPPED = 235, 224
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Block:
    """Attributes have timm's names, since they are the keys in its file."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm(outputs), nn.BatchNorm(outputs)
        self.downsample = []
        if stride > 1:  # The shortcut must change shape too.
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = [projection, nn.BatchNorm(outputs)]

    def __call__(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + x.sequential(self.downsample)).relu()


class ResNet18:
    def __init__(self) -> None:
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, padding=3, bias=False), nn.BatchNorm(64)
        self.layer1 = [Block(64, 64), Block(64, 64)]
        self.layer2 = [Block(64, 128, stride=2), Block(128, 128)]
        self.layer3 = [Block(128, 256, stride=2), Block(256, 256)]
        self.layer4 = [Block(256, 512, stride=2), Block(512, 512)]
        self.fc = nn.Linear(512, 1000)

    def __call__(self, images: Tensor) -> Tensor:
        x = self.bn1(self.conv1(images)).relu().max_pool2d(3, stride=2, padding=1)
        x = x.sequential([*self.layer1, *self.layer2, *self.layer3, *self.layer4])
        return self.fc(x.mean(axis=(2, 3)))


def pretrained() -> ResNet18:
    weights = nn.state.safe_load(hf_hub_download(WEIGHTS, "model.safetensors"))
    nn.state.load_state_dict(model := ResNet18(), weights, verbose=False)
    return model


def read_picture(path: Path) -> Tensor:
    """A batch of one. Cameras store a picture unturned, with a note of which way is up."""
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read {path} as a picture: {error}")
    if picture.mode.startswith("I;16"):  # Converting would clip these to white, and not scale them.
        picture = picture.convert("I").point(lambda value: value / 257)
    width, height = (side * SCALED // min(picture.size) for side in picture.size)
    picture = picture.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    left, top = round((width - CROPPED) / 2), round((height - CROPPED) / 2)
    pixels = Tensor(np.asarray(picture.crop((left, top, left + CROPPED, top + CROPPED))))
    return ((pixels / 255 - Tensor(MEAN)) / Tensor(DEVIATION)).permute(2, 0, 1)[None]


def main(path: Path) -> None:
    picture = read_picture(path)
    names = json.loads(Path(hf_hub_download(CLASS_NAMES, "config.json")).read_bytes())["id2label"]
    chances, classes = pretrained()(picture)[0].softmax().topk(5)
    for chance, number in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%}  {names[str(number)]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="a picture in any format that pillow reads")
    try:
        main(parser.parse_args().path)
    except (WeftgradError, OSError) as error:
        sys.exit(str(error))

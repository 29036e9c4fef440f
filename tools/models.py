"""ResNets (He et al., 2015) in plain torch, so that the demo and the benchmarks need no torchvision."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class Block(nn.Module):
    """Two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck that ends four times as wide, and a shortcut."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        self.outputs = 4 * width if bottleneck else width
        self.conv1 = _conv(inputs, width, 1) if bottleneck else _conv(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, stride if bottleneck else 1)
        self.bn2 = nn.BatchNorm2d(width)
        if bottleneck:
            self.conv3 = _conv(width, self.outputs, 1)
            self.bn3 = nn.BatchNorm2d(self.outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or inputs != self.outputs:
            self.shortcut = nn.Sequential(
                _conv(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(self.relu(y)))
        y += self.shortcut(x)
        return self.relu(y)


def _resnet(depths: Sequence[int], bottleneck: bool, num_classes: int) -> nn.Module:
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_conv(3, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        pool=nn.MaxPool2d(3, 2, 1),
    )
    channels = 64
    for stage, depth in enumerate(depths):
        blocks = []
        for index in range(depth):
            blocks.append(Block(channels, 64 << stage, 2 if stage and not index else 1, bottleneck))
            channels = blocks[-1].outputs
        parts[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    parts.update(average=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, num_classes))
    return nn.Sequential(parts)


def resnet18(num_classes: int = 1000) -> nn.Module:
    return _resnet((2, 2, 2, 2), False, num_classes)


def resnet50(num_classes: int = 1000) -> nn.Module:
    return _resnet((3, 4, 6, 3), True, num_classes)

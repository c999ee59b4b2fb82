"""A layer of 48 channels for each way in which the CPU convolves."""

from torch import nn

LAYERS = {
    "plain": lambda: nn.Conv2d(48, 70, 3, padding=1),
    "Winograd's": lambda: nn.Conv2d(48, 144, 3, padding=(1, 2)),
    "a stem": lambda: nn.Conv2d(48, 16, 7, stride=2, padding=3, bias=False),
    "dilated": lambda: nn.Conv2d(48, 20, (3, 2), dilation=(2, 3), padding=(0, 4)),
    "grouped": lambda: nn.Conv2d(48, 36, 3, groups=4),
    "groups of 2": lambda: nn.Conv2d(48, 48, 3, padding=1, groups=24),
    "groups of 4": lambda: nn.Conv2d(48, 48, (3, 2), stride=2, dilation=2, groups=12),
    "groups of 8": lambda: nn.Conv2d(48, 48, 3, padding=2, groups=6, bias=False),
    "depthwise": lambda: nn.Conv2d(48, 48, 5, stride=2, padding=2, groups=48),
    "a multiplier": lambda: nn.Conv2d(48, 96, 3, groups=48),
    "padded pixels": lambda: nn.Conv2d(48, 8, 1, padding=1),
    "a line": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(48, 24, 4, stride=3, padding=2)),
}

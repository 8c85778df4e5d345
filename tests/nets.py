"""Small networks, one for each shape of graph. All take (N, 3, 8, 8)."""

import torch
import torch.nn.functional as F
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Where the tests train."""


def unit(inputs, outputs, kernel=3, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """Adds in place, as torchvision's blocks do."""

    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.a, self.b = unit(inputs, outputs, stride=stride), unit(outputs, outputs)
        self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.b(self.relu(self.a(x)))
        out += self.shortcut(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = unit(3, width)
        self.early = nn.Sequential(Residual(width, width))
        self.late = nn.Sequential(Residual(width, 2 * width, 2), Residual(2 * width, 2 * width))
        self.head = nn.Linear(2 * width, 4)

    def forward(self, x):
        return self.head(self.late(self.early(F.relu(self.stem(x)))).mean((2, 3)))


class InlineBranch(nn.Module):
    """Its residual branch is no module of its own."""

    def __init__(self):
        super().__init__()
        self.stem, self.up, self.down = unit(3, 16), unit(16, 32, 1), unit(32, 16, 1)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.down(F.relu6(self.up(x)))
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class PaddedShortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b = unit(3, 8), unit(8, 16, stride=2), unit(16, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = self.b(F.relu(self.a(x))) + F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 4, 4))
        return self.head(F.relu(x).mean((2, 3)))


class ConcatDepthwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = unit(3, 8), unit(3, 12)
        self.depthwise, self.mix = unit(20, 40, groups=20), unit(40, 8, 1)
        self.gain = nn.Parameter(torch.rand(8) + 0.5)
        self.head = nn.Linear(8 * 16, 4)

    def forward(self, x):
        x = F.relu(self.depthwise(torch.cat([self.left(x), self.right(x)], 1)))
        return self.head(F.max_pool2d(self.mix(x) * self.gain[:, None, None], 2).flatten(1))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.squeeze, self.excite = unit(3, 16), nn.Linear(16, 8), nn.Linear(8, 16)
        self.tail, self.head = unit(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        x = F.silu(self.stem(x))
        gate = torch.sigmoid(self.excite(F.relu(self.squeeze(x.mean((2, 3))))))
        return self.head(self.tail(x * gate[:, :, None, None]).mean((2, 3)))


class Tokens(nn.Module):
    """Its linear layers see three axes."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 16, 2, 2)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = self.embed(x).flatten(2).transpose(1, 2)
        return self.head((x + self.mlp(x)).mean(1))


class HardCoded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = unit(3, 8), unit(8, 8), nn.Linear(512, 4)

    def forward(self, x):
        return self.head(self.second(F.relu(self.first(x))).view(-1, 512))


class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.tail, self.head = unit(3, 16), unit(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        left, right = self.stem(x).chunk(2, 1)
        return self.head(self.tail(left * right).mean((2, 3)))


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.twos, self.fours = unit(3, 16), unit(16, 32, groups=2), unit(32, 32, groups=4)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        x = F.relu(self.twos(F.relu(self.stem(x))))
        return self.head((x + self.fours(x)).mean((2, 3)))


class Shuffled(nn.Module):
    def __init__(self, shape=(2, -1)):
        super().__init__()
        self.left, self.right, self.mix, self.head = unit(3, 12), unit(3, 12), unit(24, 8), nn.Linear(512, 4)
        self.shape = shape

    def forward(self, x):
        x = torch.cat([self.left(x), self.right(x)], 1).unflatten(1, self.shape)
        x = self.mix(F.relu(x.transpose(1, 2).contiguous().flatten(1, 2)))
        return self.head(x.permute(0, 2, 3, 1).flatten(1))


class Upsampled(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.up, self.head = unit(3, 16, stride=2), nn.ConvTranspose2d(16, 8, 2, 2), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(F.relu(self.up(F.relu(self.stem(x)))).mean((2, 3)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(24, 16), nn.Linear(16, 4)
        self.lstm = nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.lstm(self.embed(x.transpose(1, 2).flatten(2)))[0].mean(1))


class AuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, self.auxiliary = unit(3, 12), nn.Linear(12, 4), nn.Linear(12, 4)

    def forward(self, x):
        x = self.stem(x).mean((2, 3))
        return (self.head(x), self.auxiliary(x)) if self.training else self.head(x)


class SwappedAtSix(nn.Module):
    """Still runs once it is narrowed, but with its channels in the wrong places."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = unit(3, 12), nn.Linear(12, 4)

    def forward(self, x):
        return self.head(torch.cat(self.stem(x).split(6, 1)[::-1], 1).mean((2, 3)))


class Glu(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.tail, self.head = unit(3, 32), unit(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.tail(F.glu(self.stem(x), 1)).mean((2, 3)))


class SubPixel(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.tail, self.head = unit(3, 32), unit(8, 8), nn.Linear(32, 4)

    def forward(self, x):
        x = self.tail(F.relu(F.pixel_shuffle(self.stem(x), 2)))
        return self.head(F.pixel_unshuffle(x, 2).mean((2, 3)))


class Siamese(nn.Module):
    """One tower runs twice, on inputs of different sizes."""

    def __init__(self):
        super().__init__()
        self.tower, self.head = nn.Sequential(unit(3, 16), nn.ReLU(), Residual(16, 16)), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(torch.cat([self.tower(each).mean((2, 3)) for each in (x, 0.5 * x[..., ::2, ::2])], 1))


class _RotaryAttention(nn.Module):
    """Two query heads share each head of keys and values."""

    def __init__(self, repeat):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(16, 32), nn.Linear(16, 16), nn.Linear(16, 16)
        self.out, self.repeat = nn.Linear(32, 16), repeat

    def forward(self, x):
        q, k, v = (each(x).unflatten(2, (-1, 4)).transpose(1, 2) for each in (self.query, self.key, self.value))
        angles = torch.arange(x.shape[1])[:, None] * torch.tensor([1, 0.3, 1, 0.3])
        q, k = (y * angles.cos() + torch.cat([-y[..., 2:], y[..., :2]], -1) * angles.sin() for y in (q, k))
        if self.repeat:
            k, v = k.repeat_interleave(2, 1), v[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        return self.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=not self.repeat).transpose(1, 2).flatten(2))


class GroupedQueries(nn.Module):
    def __init__(self, repeat=True):
        super().__init__()
        self.embed, self.attention, self.head = nn.Conv2d(3, 16, 2, 2), _RotaryAttention(repeat), nn.Linear(16, 4)

    def forward(self, x):
        x = self.embed(x).flatten(2).transpose(1, 2)
        return self.head((x + self.attention(x)).mean(1))


class ChannelNorm(nn.Module):
    """A hand-written layer norm, with the channels first. With an `offset` it scales by 1 + weight, as Gemma's does."""

    def __init__(self, width, offset=0):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(width) + 0.5), nn.Parameter(torch.rand(width))
        self.offset = offset

    def forward(self, x):
        x = x - x.mean(1, keepdim=True)
        x = x / (x.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
        return x * (self.offset + self.weight[:, None, None]) + self.bias[:, None, None]


NETS = [ResNet, InlineBranch, PaddedShortcut, ConcatDepthwise, Gated, Tokens, HardCoded, Chunked, Grouped, Shuffled]


def images(count, seed=0):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))


def built(kind, seed=0):
    """With batch normalisation that is not the identity."""
    torch.manual_seed(seed)
    model = kind()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.2)
    with torch.no_grad():
        model(images(64, seed + 1))
    return model.eval()

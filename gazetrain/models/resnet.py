"""ResNet18 and ResNet50 (He et al., 2016), with the key names that published weights use."""

from typing import Literal, Self

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from gazedata.common.errors import GazekitError, unknown_name

from .base import Pretrained
from .layers import Pixels, conv_norm, init_convolutions, pixel_rows, resized

TrunkName = Literal["resnet50", "resnet18"]


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    same_shape = stride == 1 and inputs == outputs
    return nn.Identity() if same_shape else conv_norm(inputs, outputs, stride=stride)


class _Basic(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_norm(inputs, width, 3, stride)
        self.conv2, self.bn2 = conv_norm(width, width, 3)
        self.downsample = _shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(y)).add_(self.downsample(x)).relu_()


class _Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_norm(inputs, width)
        self.conv2, self.bn2 = conv_norm(width, width, 3, stride)
        self.conv3, self.bn3 = conv_norm(width, 4 * width)
        self.downsample = _shortcut(inputs, 4 * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


_DESIGNS: dict[TrunkName, tuple[type[_Basic] | type[_Bottleneck], tuple[int, ...]]] = {
    "resnet50": (_Bottleneck, (3, 4, 6, 3)),
    "resnet18": (_Basic, (2, 2, 2, 2)),
}


class ResNet(nn.Module):
    """Scaled images (B, 3, H, W) in, a map (B, `features`, H / 32, W / 32) out.

    With fewer than 4 `stages`, the map is twice as fine for each that is left out.
    """

    def __init__(self, name: TrunkName, stages: int = 4) -> None:
        super().__init__()
        if name not in _DESIGNS:
            raise unknown_name("trunk", name, _DESIGNS)
        self.name = name
        block, depths = _DESIGNS[name]
        self.conv1, self.bn1 = conv_norm(3, 64, 7, stride=2)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        inputs, layers = 64, [nn.Sequential() for _ in depths]
        for stage, depth in enumerate(depths[:stages]):
            for stride in [2 if stage else 1] + [1] * (depth - 1):
                layers[stage].append(block(inputs, 64 * 2**stage, stride))
                inputs = 64 * 2**stage * block.expansion
        self.layer1, self.layer2, self.layer3, self.layer4 = layers
        self.features = inputs
        self.statistics_fixed = False
        init_convolutions(self)

    def freeze(self, *, stem_only: bool = False) -> Self:
        """Fix all the batch statistics, and the weights too: all of them, or just the stem's."""
        for part in (self.conv1, self.bn1) if stem_only else (self,):
            part.requires_grad_(False)
        self.statistics_fixed = True
        return self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.statistics_fixed)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling and ReLU commute, and in this order ReLU has a quarter of the pixels.
        x = self.maxpool(self.bn1(self.conv1(x))).relu_()
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


class Trunk(ResNet):
    """Uint8 RGB images (B, H, W, 3) in, pooled features (B, `features`) out.

    With `input_px`, the images are first resized to that side.
    """

    def __init__(self, name: TrunkName, input_px: int | None = None) -> None:
        super().__init__(name)
        self.pixels = Pixels()
        self.input_px = input_px

    def forward(self, images: Tensor) -> Tensor:
        x = self.pixels(images)
        x = super().forward(resized(x, self.input_px) if self.input_px else x)
        return pixel_rows(x).mean(dim=1)


REPOSITORIES = {"resnet50": "timm/resnet50.a1_in1k", "resnet18": "timm/resnet18.a1_in1k"}
_FILE = "model.safetensors"


def imagenet(part: str = "") -> Pretrained:
    """ImageNet weights for a ResNet: a model's submodule `part`, or the module itself."""

    def load(module: nn.Module) -> None:
        resnet = module.get_submodule(part)
        weights = imagenet_weights(str(resnet.name))
        resnet.load_state_dict({name: weights[name] for name in resnet.state_dict()})

    terms = "ImageNet weights from timm: Apache-2.0; ImageNet itself is for research only"
    return Pretrained("imagenet", terms, load)


def imagenet_weights(name: str) -> dict[str, Tensor]:
    """A state dict for `Trunk(name)`. Only the first call on a machine uses the network."""
    if name not in REPOSITORIES:
        raise unknown_name("trunk", name, REPOSITORIES)
    path = _cached_or_downloaded(REPOSITORIES[name])
    try:
        weights = load_file(path)
    except (SafetensorError, OSError) as error:
        raise GazekitError(
            f"{path}: the ImageNet weights are damaged ({error}). Download them again with "
            f"`hf download {REPOSITORIES[name]} {_FILE} --force-download`."
        ) from error
    return {key: value for key, value in weights.items() if not key.startswith("fc.")}


def _cached_or_downloaded(repository: str) -> str:
    import huggingface_hub as hub  # slow to import, and most commands never need it
    from huggingface_hub import constants

    cached = hub.try_to_load_from_cache(repository, _FILE)
    if isinstance(cached, str):
        return cached
    try:
        # A download retries for half a minute and logs each try. This fails at once.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, _FILE), timeout=10)
        return hub.hf_hub_download(repository, _FILE)
    except Exception as error:  # the classes depend on which HTTP client the hub's version uses
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise GazekitError(
            f"Could not download the ImageNet weights {repository} ({reason}). Connect to the "
            f"network, or run `hf download {repository} {_FILE}` elsewhere and copy its cache to "
            f"{constants.HF_HUB_CACHE}. To do without them, pass `--head none` for a head "
            "branch, and otherwise `--init none`."
        ) from error

"""ImageNet weights for the ResNet trunks, from timm's repositories on the Hugging Face Hub."""

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gazedata.common.errors import GazekitError, unknown_name

REPOSITORIES = {"resnet50": "timm/resnet50.a1_in1k", "resnet18": "timm/resnet18.a1_in1k"}
_FILE = "model.safetensors"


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
            f"{constants.HF_HUB_CACHE}. To do without them, pass `--head none` to train or "
            "`--init none` to pretrain-head."
        ) from error

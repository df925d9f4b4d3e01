"""Every model's steps, as a GPU would be given them."""

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

from gazetrain.models import LOSSES
from support.fake_cuda import CUDA, HostSync, fake_cuda, recipes, step_peaks_bytes

pytestmark = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="fake CUDA tensors need torch's CUDA build"
)
RECIPES = recipes(-1)  # "strong" also augments, and averages the weights.


@pytest.mark.parametrize("name", RECIPES)
def test_steps_stay_on_the_gpu_and_validation_needs_less_memory(name):
    training_bytes, validation_bytes = step_peaks_bytes(*RECIPES[name], size_px=224, steps=1)
    assert 0 < validation_bytes <= training_bytes


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda loss: loss + torch.ones(2).sum(0, keepdim=True), RuntimeError),
        (lambda loss: loss / loss.item(), DataDependentOutputException),
        (lambda loss: loss.cpu(), HostSync),
        (lambda loss: loss * torch.ones(2).to(CUDA).sum(), HostSync),
    ],
)
def test_mistakes_are_noticed(mistake, error, monkeypatch):
    angular = LOSSES["angular"]
    monkeypatch.setitem(LOSSES, "angular", lambda *arguments: mistake(angular(*arguments)))
    with pytest.raises(error, match="device|local_scalar|_to_copy"):
        step_peaks_bytes(*RECIPES["gazetr-conv"], size_px=32)


def test_memory_counts_live_storage_once_and_autocast_is_on():
    with fake_cuda() as watch:
        matrix = torch.empty(100, 100, device=CUDA)
        for _ in range(3):
            matrix.T.exp()
        assert watch.peak_bytes == 80_000
        with torch.autocast("cuda", torch.bfloat16):
            assert (matrix @ matrix).dtype == torch.bfloat16

"""Machines that the tests do not run on, imitated at the calls which tell them apart."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from gazedata import GazekitError
from gazekit_cli import launch
from gazetrain import distributed as ranks
from gazetrain import hardware
from gazetrain.data.loader import BatchLoader
from gazetrain.distributed import ALONE, Ranks
from gazetrain.hardware import choose_hardware, usable_gpu_count
from gazetrain.models.weights import load_tensors, save_tensors
from support.rendered import corpus_of

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
V100, T4, L40, FUTURE = (7, 0), (7, 5), (8, 9), (13, 0)
OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")


@pytest.fixture
def install(monkeypatch):
    def gpus(*capabilities, architectures=CUDA_13, works=True):
        def capability(device):
            found = capabilities[getattr(device, "index", device) or 0]
            if isinstance(found, Exception):
                raise found
            return found

        def ones(*shape, device):
            if not works:
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nMore lines")
            return np.ones(shape)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    hardware._warn_once.cache_clear()
    return gpus


@pytest.mark.parametrize(
    ("gpu", "works", "words"),
    [
        (OLD_DRIVER, True, "found version 12020.*cu126"),
        (V100, True, r"no kernels for the Tesla \(sm_70\).*cu126"),
        (FUTURE, True, "sm_130.*a later CUDA"),
        (T4, False, "uncorrectable ECC"),
    ],
)
def test_an_unusable_gpu_is_refused_or_loudly_passed_over(install, capsys, gpu, works, words):
    install(gpu, works=works)
    with pytest.raises(GazekitError, match=words) as refusal:
        choose_hardware("cuda", "auto", ALONE)
    assert [choose_hardware("auto", "auto", ALONE).device.type for _ in range(2)] == ["cpu"] * 2
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.startswith("WARNING: running on the CPU")
    assert warning.endswith(str(refusal.value).removesuffix(" Or use --device cpu."))


def test_gpus_count_if_a_binary_or_ptx_runs_on_them(install):
    install(T4, L40, V100, T4)
    assert usable_gpu_count() == 2
    install(FUTURE, architectures=[*CUDA_13, "compute_120"])
    assert usable_gpu_count() == 1
    assert choose_hardware("auto", "auto", ALONE).device.type == "cuda"


def test_ranks_fall_back_together_or_not_at_all(install):
    install(V100)
    assert {choose_hardware("auto", "auto", Ranks(r, 2, r)).device.type for r in (0, 1)} == {"cpu"}
    install(T4, V100)
    assert choose_hardware("auto", "auto", Ranks(0, 2, 0)).device == torch.device("cuda:0")
    with pytest.raises(GazekitError, match="CUDA_VISIBLE_DEVICES"):
        choose_hardware("auto", "auto", Ranks(1, 2, 1))


def test_mps_trains_only_from_torch_2_14(install, monkeypatch):
    install()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))
    assert choose_hardware("auto", "auto", ALONE).device.type == "cpu"
    assert choose_hardware("auto", "auto", ALONE, training=False).device.type == "mps"
    with pytest.raises(GazekitError, match="Install torch 2.14"):
        choose_hardware("mps", "auto", ALONE)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.14.0"))
    assert choose_hardware("auto", "auto", ALONE).device.type == "mps"


def test_nccls_own_message_is_kept():
    error = dist.DistBackendError("NCCL error in: Utils.cpp\nLast error:\nDuplicate GPU detected")
    with pytest.raises(GazekitError, match="Duplicate GPU detected"), ALONE.handle_dist_errors():
        raise error


def test_a_failed_nccl_rank_does_not_wait_for_its_peers_at_exit(install, monkeypatch):
    install(T4, T4)
    backends, at_exit = [], []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(ranks.atexit, "register", at_exit.append)
    monkeypatch.setattr(ranks, "_stop_with_launcher", lambda launcher: None)
    monkeypatch.setattr(dist, "init_process_group", lambda name, timeout: backends.append(name))
    for name, value in {"is_nccl_available": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    ranks.join_ranks()
    assert (backends, at_exit) == (["cpu:gloo,cuda:nccl"], [])


def test_on_windows_the_launcher_needs_neither_libuv_nor_lo(monkeypatch):
    def without_libuv(*arguments, **options):
        raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")

    environment = {key: value for key, value in launch.os.environ.items() if "GLOO" not in key}
    monkeypatch.setattr(launch.os, "environ", environment)
    monkeypatch.setattr(launch, "logging", SimpleNamespace(disable=lambda level: None, ERROR=0))
    windows = {"platform": "win32", "argv": ["gazekit", "--version"]}
    monkeypatch.setattr(launch, "sys", SimpleNamespace(**vars(sys) | windows))
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    monkeypatch.setattr(dist, "TCPStore", without_libuv)
    backend = "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend"
    monkeypatch.setattr(f"{backend}.TCPStore", without_libuv)
    with pytest.raises(SystemExit, match="0"):
        launch.spread(2)
    assert "GLOO_SOCKET_IFNAME" not in environment


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loaded_tensors_do_not_keep_their_file_mapped(tmp_path):
    save_tensors(path := tmp_path / "checkpoint.safetensors", {"best": torch.arange(9.0)})
    tensors, _ = load_tensors(path, "")
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert tensors["best"].sum() == 36


def test_a_scan_stays_within_the_training_batch(people):
    reader = BatchLoader(corpus_of(people), torch.device("cpu"), max_scan_batch=20)
    assert [len(batch.images) for batch in reader.scan(np.arange(48))] == [20, 20, 8]

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

from prunekit import PrunekitError, least_busy_gpus

IN_USE = {"a": 0, "b": 900, "c": 20, "d": 500}


@pytest.fixture(params=["nvidia-smi", "cuda alone"])
def show(request, monkeypatch):
    """Makes some of four cards visible, in the given order, as CUDA_VISIBLE_DEVICES does."""

    def smi(*_, **__):
        if request.param == "cuda alone":
            raise FileNotFoundError
        return SimpleNamespace(stdout="".join(f"GPU-{card}, {used}\n" for card, used in IN_USE.items()))

    def make_visible(cards):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(subprocess, "run", smi)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=cards[index]))
        asked = (lambda index: (1000 - IN_USE[cards[index]], 1000)) if request.param == "cuda alone" else None
        monkeypatch.setattr(torch.cuda, "mem_get_info", asked)

    return make_visible


def test_emptiest_visible_cards_in_torchs_numbering(show):
    show("abcd")
    assert least_busy_gpus(2) == [0, 2]
    show("dbc")
    assert (least_busy_gpus(1), least_busy_gpus(2)) == ([2], [0, 2])


@pytest.mark.parametrize(("k", "cause"), [(3, "Asked for 3 GPUs, but 2 are visible"), (0, "at least 1")])
def test_impossible_count_is_refused(show, k, cause):
    show("ab")
    with pytest.raises(PrunekitError, match=cause):
        least_busy_gpus(k)


@pytest.mark.parametrize(
    ("environment", "models", "order", "best"),
    [
        ({}, "AAAA", "abcd", [0]),
        ({"CUDA_VISIBLE_DEVICES": "3, 1,2"}, "AAAA", "dbc", [2]),
        ({"CUDA_VISIBLE_DEVICES": "1,3,-1,0"}, "AAAA", "bd", [1]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-b,GPU-a"}, "ABAB", "ba", [1]),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "ABAB", "abcd", [0]),
        ({}, "ABAB", "bdac", [2]),  # CUDA puts the faster model first
        ({}, "", "bdca", [3]),  # no nvidia-smi
    ],
)
def test_cuda_is_not_initialised_in_this_process(environment, models, order, best, monkeypatch):
    process, initialised = os.getpid(), []

    def card(index):
        initialised.append(os.getpid() == process)
        return order[index]

    table = "".join(f"GPU-{name}, {IN_USE[name]}, {model}\n" for name, model in zip(IN_USE, models, strict=False))
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=table))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(order))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=card(index)))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (1000 - IN_USE[card(index)], 1000))
    assert least_busy_gpus(1) == best
    assert not any(initialised)


@pytest.mark.gpu
def test_all_real_cards_can_be_asked_for():
    assert least_busy_gpus(torch.cuda.device_count()) == list(range(torch.cuda.device_count()))

import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from toolkit.upstream.mapped_memory import release_pages


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to release pages")
def test_a_mapped_tensor_leaves_the_process_and_keeps_its_values(tmp_path):
    values, path = torch.arange(1_000_000), tmp_path / "weights.safetensors"
    save_file({"values": values}, path)
    mapped = load_file(path)["values"]

    def resident():
        return sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(path))

    assert torch.equal(mapped, values)
    assert resident() >= values.nbytes
    release_pages(mapped)
    assert resident() < values.nbytes / 100
    assert torch.equal(mapped, values)


def test_an_ordinary_tensor_is_left_alone():
    values = torch.ones(1_000_000)
    release_pages(values)
    assert values.sum() == 1_000_000

"""Sharing a real GPU with torch."""

import numpy as np
import pytest

from hwcfg.device import WeightCache, ensure_on
from support.cuda import noise

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs a build of torch that can use this GPU")
    return module


def test_torch_reads_an_upload_on_its_own_stream_without_a_copy(torch):
    source = noise(256 << 20)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = ensure_on(source, "cuda")
        shared = torch.from_dlpack(tensor)
        assert np.array_equal(shared.flip(0).cpu().numpy(), source[::-1])
    assert shared.data_ptr() == torch.as_tensor(tensor, device="cuda").data_ptr()


def test_a_torch_tensor_is_read_only_after_its_kernels_finish(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        product = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
        product = product @ product
        assert (ensure_on(product.T[::2], "cpu") == 4096).all()
        assert torch.from_dlpack(WeightCache(0).put("w", product)).data_ptr() == product.data_ptr()

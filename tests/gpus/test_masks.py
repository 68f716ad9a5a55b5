import os
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hwcfg import _core
from support import masks, sim

UUIDS = ("GPU-ab1", "GPU-ab2", "GPU-c", "GPU-d0")
TABLE = masks.NUMBERED | masks.by_uuid(sim.uuid_of(0), sim.uuid_of(1))


@pytest.mark.parametrize("nvml", [True, False], ids=["nvml", "driver"])
def test_every_mask_in_one_process(on, nvml):
    """pytorch/pytorch#95073: the result for the first mask must not be cached."""
    code = f"""
        import os
        uuids = [gpu.uuid for gpu in hwcfg.gpus()]
        result = {{}}
        for mask in {list(TABLE)!r}:
            os.environ["CUDA_VISIBLE_DEVICES"] = mask
            result[mask] = [uuids.index(gpu.uuid) for gpu in hwcfg.gpus()]
    """
    assert on([sim.H100] * 3, code, nvml=nvml) == TABLE


@pytest.fixture(scope="module")
def torch_cuda():
    return pytest.importorskip("torch").cuda


ITEMS = st.sampled_from([*"0123", "GPU-a", "GPU-", *UUIDS]) | st.text("0123459-+ \txG", max_size=4)


@settings(max_examples=1500)
@given(mask=st.lists(ITEMS, max_size=5).map(",".join))
def test_the_parser_agrees_with_torchs(torch_cuda, mask):
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=mask):
        try:
            items = torch_cuda._parse_visible_devices()
        except ValueError:
            assume(False)  # torch raises on a lone sign, where the list should end
    if items and isinstance(items[0], str):
        expected = torch_cuda._transform_uuid_to_ordinals(items, list(UUIDS))
    else:
        expected = items[: next((n for n, item in enumerate(items) if item >= len(UUIDS)), None)]
    assert _core.apply_gpu_mask(mask.encode(), UUIDS, False) == expected

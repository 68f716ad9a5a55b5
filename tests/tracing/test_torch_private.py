"""Only _model/tracing/torch_private.py may use torch's private API."""

import ast
import re

import pytest

from support import REPOSITORY

torch = pytest.importorskip("torch")

PACKAGE = REPOSITORY / "python" / "hwcfg"
TRACING = PACKAGE / "_model" / "tracing"
PRIVATE_NAME = re.compile(r"_[A-Za-z]\w*")
TORCH_NAMESPACES = {"torch", "nn", "functional", "aten"}
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_replace"}
# The private names of other libraries that the tracer uses.
NOT_TORCHS = NAMED_TUPLE_METHODS | {
    # Python's
    "_current_frames",
    "_exit",
    "_find_and_load",
    "_getframe",
    # the name of a TypeVar
    "_Value",
    # transformers'
    "_attn_implementation",
    "_attn_implementation_internal",
    "_can_set_attn_implementation",
    "_extra_content",
    "_keep_in_fp32_modules_strict",
    "_kernels_device",
    "_MAPPING",
    "_MODEL_TO_CONVERSION_PATTERN",
    "_NAMES",
    "_supports_flash_attn",
    "_supports_sdpa",
    "_use_kernels",
}
TENSOR_AND_MODULE_NAMES = {*dir(torch.Tensor), *dir(torch.nn.Module())}


def private_uses(code, *, is_tracer):
    """Yields each private name of torch's in the code.

    The tracer handles torch's objects everywhere, so there any private name counts unless it is
    listed as another library's. Elsewhere, it counts if it is reached through one of torch's
    namespaces, or if tensors or modules have an attribute of that name.
    """
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{name.name}".strip(".") for name in node.names]
            yield from (path for path in paths if is_private_torch_path(path))
        elif isinstance(node, ast.Attribute) and PRIVATE_NAME.fullmatch(node.attr):
            owner = ast.unparse(node.value)
            is_torchs = owner.partition(".")[0] in TORCH_NAMESPACES
            is_suspect = is_tracer or node.attr in TENSOR_AND_MODULE_NAMES
            if is_torchs or (is_suspect and owner != "self" and node.attr not in NOT_TORCHS):
                yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            is_suspect = is_tracer and PRIVATE_NAME.fullmatch(text) and text not in NOT_TORCHS
            if is_suspect or is_private_torch_path(text):
                yield text


def is_private_torch_path(path):
    first, *others = path.split(".")
    return first == "torch" and any(map(PRIVATE_NAME.fullmatch, others))


@pytest.mark.parametrize(
    ("code", "is_tracer"),
    [
        ("import torch._dynamo", False),
        ("from torch._subclasses import FakeTensor", False),
        ("from torch.utils import _python_dispatch", False),
        ("torch._C.DisableTorchFunction()", False),
        ("sys.modules.get('torch._dynamo')", False),
        ("aten._softmax.default", False),
        ("module._parameters", False),
        ("node._sequence_nr()", True),
        ("vars(module)['_buffers']", True),
    ],
)
def test_each_kind_of_use_is_found(code, is_tracer):
    assert list(private_uses(code, is_tracer=is_tracer))


def test_no_other_file_uses_torchs_private_api():
    found = [
        (path.relative_to(PACKAGE).as_posix(), name)
        for path in sorted(PACKAGE.rglob("*.py"))
        if path != TRACING / "torch_private.py"
        for name in private_uses(path.read_bytes(), is_tracer=path.parent == TRACING)
    ]
    assert found == []

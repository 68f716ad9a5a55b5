"""MachineSpecs and its YAML form."""

import functools
import os
from dataclasses import dataclass, fields
from typing import Any

import yaml

from hwcfg._base.user_files import StrPath, read_bytes

_LIMIT_MIB = 1
_STANDARD_TAGS = "tag:yaml.org,2002:"
_TEXT_TAGS = tuple(
    _STANDARD_TAGS + kind for kind in ("str", "int", "float", "bool", "timestamp", "value")
)
_NULL_TAG = _STANDARD_TAGS + "null"
# Those with a C exist only where PyYAML was built with LibYAML.
_LOADERS = [
    getattr(yaml, name)
    for kind in ("", "Full", "Unsafe", "Safe")
    for name in (f"{kind}Loader", f"C{kind}Loader")
    if hasattr(yaml, name)
]


@functools.total_ordering
@dataclass
class MachineSpecs(yaml.YAMLObject):
    """A host and one of its GPUs, as text to keep beside benchmark results."""

    yaml_tag = "!rrperfMachineSpecs"
    yaml_loader = _LOADERS

    hostname: str = ""
    cpu: str = ""
    kernel: str = ""
    ram: str = ""
    distro: str = ""
    rocmversion: str = ""
    vbios: str = ""
    gpuid: str = ""
    deviceinfo: str = ""
    vram: str = ""
    perflevel: str = ""
    mclk: str = ""
    sclk: str = ""

    def _values(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in _NAMES}

    def __str__(self) -> str:
        return yaml.dump(self)

    def __hash__(self) -> int:
        return hash(tuple(self._values().values()))

    def __lt__(self, other: "MachineSpecs") -> bool:
        return str(self) < str(other) if isinstance(other, MachineSpecs) else NotImplemented

    @classmethod
    def to_yaml(cls, dumper: Any, data: "MachineSpecs") -> Any:
        return dumper.represent_mapping(cls.yaml_tag, data._values(), flow_style=False)

    @classmethod
    def from_yaml(cls, loader: Any, node: yaml.Node) -> "MachineSpecs":
        """Takes each value as typed, so that 0x75a0 and 6.10 do not turn into numbers."""
        if not isinstance(node, yaml.MappingNode):
            raise _broken("expected 'key: value' lines after the tag", node)
        values: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag not in _TEXT_TAGS:
                raise _broken("expected a plain key", key)
            name = key.value.lower()
            if name in values:
                raise _broken(f"{name} is given twice", key)
            if name not in _NAMES:
                continue
            if not isinstance(value, yaml.ScalarNode) or value.tag not in (_NULL_TAG, *_TEXT_TAGS):
                raise _broken(f"{name} must be text", value)
            values[name] = None if value.tag == _NULL_TAG else value.value
        return cls(**values)

    def pretty_string(self) -> str:
        return (
            "Host info:\n"
            f"    hostname:       {self.hostname}\n"
            f"    cpu info:       {self.cpu}\n"
            f"    ram:            {self.ram}\n"
            f"    distro:         {self.distro}\n"
            f"    kernel version: {self.kernel}\n"
            f"    rocm version:   {self.rocmversion}\n"
            "Device info:\n"
            f"    device:            {self.deviceinfo}\n"
            f"    vbios version:     {self.vbios}\n"
            f"    vram:              {self.vram}\n"
            f"    performance level: {self.perflevel}\n"
            f"    system clock:      {self.sclk}\n"
            f"    memory clock:      {self.mclk}\n"
        )


MachineSpecs.__module__ = "hwcfg.specs"
_NAMES = tuple(field.name for field in fields(MachineSpecs))
for _dumper in ("Dumper", "SafeDumper", "CDumper", "CSafeDumper"):
    if hasattr(yaml, _dumper):
        getattr(yaml, _dumper).add_multi_representer(MachineSpecs, MachineSpecs.to_yaml)


def _broken(problem: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.constructor.ConstructorError(problem=problem, problem_mark=node.start_mark)


def load_machine_specs(path: StrPath) -> MachineSpecs:
    """The specs in a file; empty ones if it is absent or lacks the tag. No code in it is run."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or os.PathLike, not {type(path).__name__}")
    try:
        contents = read_bytes(path, limit_mib=_LIMIT_MIB)
    except (FileNotFoundError, NotADirectoryError):
        return MachineSpecs()
    # A file without the tag need not be YAML. The NULs are those of UTF-16.
    if MachineSpecs.yaml_tag.encode() not in contents.replace(b"\0", b""):
        return MachineSpecs()
    try:
        return _parse(contents)
    except yaml.MarkedYAMLError as error:
        problem = " ".join(filter(None, (error.context, error.problem)))
        line = error.problem_mark.line + 1 if error.problem_mark else 1
    except yaml.reader.ReaderError as error:
        problem, line = (
            f"not YAML text ({error.reason})",
            contents.count(b"\n", 0, error.position) + 1,
        )
    raise ValueError(f"{os.fspath(path)}, line {line}: {problem}")


def _parse(contents: bytes) -> MachineSpecs:
    """Builds nodes only. No constructor but ours ever sees them."""
    loader = yaml.SafeLoader(contents)
    tagged = []
    try:
        while loader.check_node():
            document = loader.get_node()
            if document is not None and document.tag == MachineSpecs.yaml_tag:
                tagged.append(document)
    except RecursionError:
        raise yaml.MarkedYAMLError(
            problem="nested too deeply", problem_mark=loader.get_mark()
        ) from None
    if len(tagged) > 1:
        raise _broken("a second set of specs starts here; a file holds one", tagged[1])
    return MachineSpecs.from_yaml(loader, tagged[0]) if tagged else MachineSpecs()

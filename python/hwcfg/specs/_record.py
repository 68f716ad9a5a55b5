"""MachineSpecs and its YAML form."""

import functools
import os
from dataclasses import dataclass, fields
from typing import Any

import yaml

from hwcfg._base.printable import escaped
from hwcfg._base.user_files import StrPath, name_of, read_bytes

_LIMIT_MIB = 1
_STANDARD_TAGS = "tag:yaml.org,2002:"
_TEXT_TAGS = tuple(
    _STANDARD_TAGS + kind for kind in ("str", "int", "float", "bool", "timestamp", "value")
)
_NULL_TAG = _STANDARD_TAGS + "null"
# The loaders whose names start with C exist only if PyYAML was built with LibYAML.
_LOADERS = [
    getattr(yaml, name)
    for kind in ("", "Full", "Unsafe", "Safe")
    for name in (f"{kind}Loader", f"C{kind}Loader")
    if hasattr(yaml, name)
]


@functools.total_ordering
@dataclass
class MachineSpecs(yaml.YAMLObject):
    """A host and one of its GPUs, as text to keep beside benchmark results.

    Specs are equal by value, hashable, and sort by their text. `str()` gives YAML under the tag
    !rrperfMachineSpecs, which PyYAML's own loaders and dumpers handle too.

    Attributes:
        hostname: NODE_NAME if that is set, else the host's name.
        cpu: The CPU's brand string.
        kernel: The kernel's release.
        ram: The host's memory, such as "23.54 GiB".
        distro: The PRETTY_NAME of os-release.
        rocmversion: The version under /opt/rocm, or "rocm info not available".
        vbios: The part number of the GPU's firmware.
        gpuid: Its PCI device id, such as "0x75a0".
        deviceinfo: Its product name.
        vram: Its memory, such as "287.98 GiB".
        perflevel: Its performance level, such as "auto".
        mclk: Its current memory clock, such as "1877Mhz".
        sclk: Its current core clock.

    Example:
        >>> from hwcfg.specs import MachineSpecs
        >>> str(MachineSpecs(cpu="EPYC")).splitlines()[:2]
        ['!rrperfMachineSpecs', 'cpu: EPYC']
    """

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

    def to_dict(self) -> dict[str, str]:
        """The fields as a dict."""
        return {name: getattr(self, name) for name in _FIELD_NAMES}

    def __str__(self) -> str:
        return yaml.dump(self)

    def __hash__(self) -> int:
        return hash(tuple(self.to_dict().values()))

    def __lt__(self, other: "MachineSpecs") -> bool:
        return str(self) < str(other) if isinstance(other, MachineSpecs) else NotImplemented

    @classmethod
    def to_yaml(cls, dumper: Any, data: "MachineSpecs") -> Any:
        """Converts specs to a YAML node. PyYAML calls this.

        Args:
            dumper: PyYAML's dumper.
            data: The specs.
        """
        return dumper.represent_mapping(cls.yaml_tag, data.to_dict(), flow_style=False)

    @classmethod
    def from_yaml(cls, loader: Any, node: yaml.Node) -> "MachineSpecs":
        """Makes specs from a YAML node. PyYAML calls this.

        Every value is kept as the text in the file, so 0x75a0 and 6.10 do not become numbers.

        Args:
            loader: PyYAML's loader.
            node: The mapping that carries the tag. Absent keys become "", and null becomes None.

        Raises:
            yaml.YAMLError: The node is not a mapping whose keys and values are text.
        """
        if not isinstance(node, yaml.MappingNode):
            raise _yaml_error("expected 'key: value' lines after the tag", node)
        values: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag not in _TEXT_TAGS:
                raise _yaml_error("expected a plain key", key)
            name = key.value.lower()
            if name in values:
                raise _yaml_error(f"{name} is given twice", key)
            if name not in _FIELD_NAMES:
                continue
            if not isinstance(value, yaml.ScalarNode) or value.tag not in (_NULL_TAG, *_TEXT_TAGS):
                raise _yaml_error(f"{name} must be text", value)
            values[name] = None if value.tag == _NULL_TAG else value.value
        return cls(**values)

    def pretty_string(self) -> str:
        """Formats the specs for a person to read. The text ends with a newline.

        Control characters, such as an escape or a line feed, are shown as backslash escapes.
        """
        shown = MachineSpecs(*map(escaped, self.to_dict().values()))
        return (
            "Host info:\n"
            f"    hostname:       {shown.hostname}\n"
            f"    cpu info:       {shown.cpu}\n"
            f"    ram:            {shown.ram}\n"
            f"    distro:         {shown.distro}\n"
            f"    kernel version: {shown.kernel}\n"
            f"    rocm version:   {shown.rocmversion}\n"
            "Device info:\n"
            f"    device:            {shown.deviceinfo}\n"
            f"    vbios version:     {shown.vbios}\n"
            f"    vram:              {shown.vram}\n"
            f"    performance level: {shown.perflevel}\n"
            f"    system clock:      {shown.sclk}\n"
            f"    memory clock:      {shown.mclk}\n"
        )


MachineSpecs.__module__ = "hwcfg.specs"
_FIELD_NAMES = tuple(field.name for field in fields(MachineSpecs))
for _dumper in ("Dumper", "SafeDumper", "CDumper", "CSafeDumper"):
    if hasattr(yaml, _dumper):
        getattr(yaml, _dumper).add_multi_representer(MachineSpecs, MachineSpecs.to_yaml)


def _yaml_error(problem: str, at: Any) -> yaml.YAMLError:
    """An error located at `at`, which is a YAML node or a parser event."""
    return yaml.constructor.ConstructorError(problem=problem, problem_mark=at.start_mark)


def load_machine_specs(path: StrPath) -> MachineSpecs:
    """Reads specs from a YAML file, without running any code in it.

    Args:
        path: The file, of up to 1 MiB. "-" is standard input.

    Returns:
        The specs, or `MachineSpecs()` if the file is missing or has no !rrperfMachineSpecs tag.

    Raises:
        TypeError: `path` is not a path.
        ValueError: The file has the tag but is malformed, or the specs are nested under a key or
            in a list. The message gives the line number.

    Example:
        >>> from hwcfg import specs
        >>> specs.load_machine_specs("absent.yaml") == specs.MachineSpecs()
        True
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or os.PathLike, not {type(path).__name__}")
    try:
        contents = read_bytes(path, limit_mib=_LIMIT_MIB)
    except (FileNotFoundError, NotADirectoryError):
        return MachineSpecs()
    # A file without the tag need not be valid YAML. NULs are dropped so that the tag is found in
    # UTF-16 files too.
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
    raise ValueError(f"{name_of(path)}, line {line}: {problem}")


def _compose_documents(loader: yaml.SafeLoader) -> list[yaml.Node]:
    documents = []
    try:
        while loader.check_node():
            documents.append(loader.get_node())
    except (RecursionError, ValueError, OverflowError) as error:
        # PyYAML lets through the errors of chr() for an escape such as "\U99999999", and of int()
        # for a huge number.
        deep = isinstance(error, RecursionError)
        problem = "nested too deeply" if deep else "an escape or a number is out of range"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=loader.get_mark()) from None
    return [document for document in documents if document is not None]


def _parse(contents: bytes) -> MachineSpecs:
    """Parses to YAML nodes only, so that no tag in the file can run a PyYAML constructor."""
    loader = yaml.SafeLoader(contents)
    tagged = [
        document for document in _compose_documents(loader) if document.tag == MachineSpecs.yaml_tag
    ]
    if len(tagged) > 1:
        raise _yaml_error("a second set of specs starts here; expected only one", tagged[1])
    if tagged:
        return MachineSpecs.from_yaml(loader, tagged[0])
    for event in yaml.parse(contents, yaml.SafeLoader):
        if getattr(event, "tag", None) == MachineSpecs.yaml_tag:
            raise _yaml_error(
                "the specs are nested here; read such a file with yaml.safe_load", event
            )
    return MachineSpecs()

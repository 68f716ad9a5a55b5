import dataclasses

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hwcfg.specs import MachineSpecs, load_machine_specs, search
from support import DATA

TEXT = (DATA / "specs-v1.yaml").read_text()
TAG = "!rrperfMachineSpecs\n"
SPECS = MachineSpecs(
    *("node-1", "AMD EPYC 9575F 64-Core Processor", "6.10", "23.54 GiB", "Ubuntu 24.04.2 LTS"),
    *("7.0.0", "113-M350-01", "0x75a0", "AMD Instinct MI350X", "287.98 GiB", "auto"),
    *("1877Mhz", "132Mhz"),
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("specs") / "specs.yaml"

    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_machine_specs(path)

    return read


def test_the_sample_of_version_1_opens_and_is_written_the_same():
    assert load_machine_specs(DATA / "specs-v1.yaml") == SPECS
    assert str(SPECS) == TEXT


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
        f"--- {TEXT}",
        f"# nightly\n\n---\n{TEXT}\n...\n",
        TEXT.replace("'", ""),
        TEXT.replace("cpu:", "CPU:"),
        TEXT + "added_later: [1]\n",
    ],
    ids=["bom and crlf", "utf-16", "marker", "comment", "unquoted", "case", "more keys"],
)
def test_files_as_people_save_them(load, saved):
    assert load(saved) == SPECS


@given(st.lists(st.text(max_size=12) | st.sampled_from(["null", "1e3", "no", ""]), max_size=13))
def test_any_text_round_trips(load, values):
    assert load(str(MachineSpecs(*values))) == MachineSpecs(*values)


def test_absent_keys_are_empty_and_null_stays_null(load):
    specs = load(f"{TAG}vram: null\ncpu: 'null'\n")
    assert specs == MachineSpecs(vram=None, cpu="null")
    assert "vram: null\n" in str(specs)


def test_no_file_or_no_tag_gives_empty_specs(load, tmp_path):
    assert load_machine_specs(tmp_path / "absent") == load("cpu: [x") == load("") == MachineSpecs()


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("cpu: x\nram: 'open\n", 4),
        ("cpu: [1]\n", 2),
        ("cpu: a\ncpu: b\n", 3),
        ("cpu: \x01\n", 2),
        ('ram: x\ncpu: "\\q"\n', 3),
        ('ram: x\ncpu: "\\U00110000"\n', 3),
        ('ram: x\ncpu: "\\UFFFFFFFF"\n', 3),
        ("x: " + "[" * 5000, 2),
        ("cpu: !!python/object/apply:os.abort []\n", 2),
        (f"cpu: a\n--- {TAG}cpu: b\n", 3),
    ],
    ids=[
        "quote",
        "list",
        "twice",
        "control",
        "escape",
        "no character",
        "past int",
        "deep",
        "code",
        "two documents",
    ],
)
def test_a_broken_file_is_named_with_its_line(load, body, line):
    with pytest.raises(ValueError, match=rf"specs\.yaml, line {line}: "):
        load(TAG + body)


@pytest.mark.parametrize("lead", ["machine:", "runs:\n-", "--- {}\n---\n- a: 1\n  b:"])
def test_nested_specs_raise_instead_of_loading_as_empty(load, lead):
    line = lead.count("\n") + 1
    with pytest.raises(ValueError, match=rf"specs\.yaml, line {line}: .*nested"):
        load(f"{lead} {TAG}    cpu: x\n")


def test_the_tag_in_a_comment_or_string_is_ignored(load):
    assert load(f"# {TAG}note: 'see {TAG.strip()}'") == MachineSpecs()


def test_a_huge_file_is_refused(load):
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        load(TEXT + "#" * (1 << 20))


@pytest.mark.parametrize("loader", [yaml.SafeLoader, yaml.FullLoader, yaml.Loader])
def test_pyyaml_handles_the_tag_nested(loader):
    assert yaml.load(yaml.dump({"runs": [SPECS]}), loader) == {"runs": [SPECS]}


def test_specs_hash_and_sort_by_value():
    other = dataclasses.replace(SPECS, cpu="Intel", hostname="a")
    assert len({SPECS, dataclasses.replace(SPECS), other}) == 2
    assert sorted([other, SPECS]) == [SPECS, other]


def test_pretty_string():
    assert SPECS.pretty_string().splitlines(keepends=True) == [
        "Host info:\n",
        "    hostname:       node-1\n",
        "    cpu info:       AMD EPYC 9575F 64-Core Processor\n",
        "    ram:            23.54 GiB\n",
        "    distro:         Ubuntu 24.04.2 LTS\n",
        "    kernel version: 6.10\n",
        "    rocm version:   7.0.0\n",
        "Device info:\n",
        "    device:            AMD Instinct MI350X\n",
        "    vbios version:     113-M350-01\n",
        "    vram:              287.98 GiB\n",
        "    performance level: auto\n",
        "    system clock:      132Mhz\n",
        "    memory clock:      1877Mhz\n",
    ]


@pytest.mark.parametrize("field", sorted(SPECS.to_dict().keys() - {"gpuid"}))
def test_pretty_string_escapes_control_characters(field):
    text = dataclasses.replace(SPECS, **{field: "é\x1b[2J\x9b\n\u202e\udcff"}).pretty_string()
    assert " é\\x1b[2J\\x9b\\n\\u202e\\udcff\n" in text and len(text.splitlines()) == 14


def test_search():
    assert (search(r"^b=(\d)$", "a=1\nb=2\n"), search("(c)", "ab")) == ("2", None)

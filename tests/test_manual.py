"""The manual's Python samples run, its links lead somewhere, and it names all that is public."""

import re

import pytest

import hwcfg
from hwcfg._preflight.comparison.traits import TRAITS
from support import REPOSITORY, sim
from support.process import run_python

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in (REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md")))
}
SAMPLES = {
    f"{path.stem}-{number}": code
    for path, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL), 1)
}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name, tmp_path):
    if "import torch" in SAMPLES[name]:
        pytest.importorskip("torch")
    done = run_python("-c", SAMPLES[name], cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_weights_sample_on_a_simulated_gpu():
    code = SAMPLES["gpu-weights-2"] + "print(dispatcher.num_gpu_layers())"
    done = run_python("-c", code, env=sim.environment([sim.H100], runtime=True))
    assert (done.stdout, done.stderr) == ("4\n", "")


def anchors(text):
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path.name, file)
            assert not anchor or anchor in anchors(PAGES[target]), (path.name, anchor)


def test_every_public_name_is_documented():
    names = [
        name for part in (hwcfg, hwcfg.device, hwcfg.report, hwcfg.specs) for name in part.__all__
    ]
    words = set(re.findall(r"[\w-]+", " ".join(PAGES.values())))
    assert [name for name in (*names, *TRAITS) if name not in words] == []

"""Tests the text of print(plan), and the HTML that a notebook shows for a plan."""

import base64
import json
import pickle
from xml.etree import ElementTree

import hwcfg
from support import DATA
from support.plans import plan


def without_spaces(text):
    return "".join(text.split())


def test_the_text_and_the_html_contain_every_reason():
    result = plan(70)
    page, table = str(result), ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    assert page.isascii() and max(map(len, page.splitlines())) <= 100
    for reason in result.reasons:
        text = without_spaces(reason.partition(": ")[2])
        assert text in without_spaces(page) and text in without_spaces("".join(table.itertext()))
    rows = [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")]
    assert ["zero", "3"] in [row[:2] for row in rows]


def test_the_verdict_comes_first_and_then_what_would_fit():
    assert str(plan(1)).startswith("Fits: training peaks at ")
    assert plan(1)._repr_html_().startswith("<p><b>Fits: </b>")
    verdict, remedies, *_ = str(plan(70)).split("\n\n")
    assert verdict.startswith("Does not fit: ") and "would make it fit" in remedies


def test_markup_and_escape_codes_in_a_capture_are_escaped(tmp_path):
    capture = json.loads((DATA / "capture-v1.json").read_bytes())
    card = {"name": "<script>\x1b[2J", "total_bytes": 1 << 36, "bf16": True}
    (tmp_path / "node.json").write_text(json.dumps(capture | {"nvidia_gpus": [card]}))
    result = hwcfg.plan("125M", sysroot=tmp_path / "node.json")
    assert r"<script>\x1b[2J" in str(result) and "&lt;script&gt;" in result._repr_html_()


def test_a_plan_that_the_first_release_pickled_prints_and_gives_its_arguments():
    stored = json.loads((DATA / "interface-v1.json").read_bytes())["pickles"]["Plan"]
    old = pickle.loads(base64.b64decode(stored["pickle"]))
    assert all(
        without_spaces(reason) in without_spaces(str(old)) for reason in stored["holds"]["reasons"]
    )
    assert "31.72 GiB" in old._repr_html_()
    arguments = old.hf_args()
    assert (arguments["per_device_train_batch_size"], arguments["optim"]) == (
        2,
        "adamw_torch_fused",
    )
    assert old.model_args()["attn_implementation"] == "sdpa"
    assert str(old).startswith("Fits\n") and old.memory.method == "formula"
    assert (old.seq_len, old.global_batch, old.dtype_name) == (None, 128, "float32")


def test_assumptions_appear_in_the_text_and_in_the_json():
    plan = hwcfg.plan(1, gpu="H100", gpu_count=8, world_size=16)
    for words in ("transformers' Trainer", "torch.compile", "every node has the same GPUs"):
        (assumption,) = (text for text in plan.assumptions if words in text)
        assert assumption in " ".join(str(plan).split())
        assert assumption in plan.to_dict()["assumptions"]
    assert set(plan.assumptions) > set(plan.memory.assumptions)
    assert not any("every node" in text for text in hwcfg.plan(1, gpu="H100").assumptions)

"""Tests the `hwcfg plan` command."""

import inspect
import json

import pytest

import hwcfg
from hwcfg._cli import main
from hwcfg._gpu.cards import CARDS
from support import DATA
from support.models import CONFIGS
from support.process import run_hwcfg

BATCH = ["--seq-len", "2048", "--global-batch-tokens", "2097152"]
NODE = ["--gpu-count", "8", "--gpu-memory-gib", "80", "--cpu-count", "64"]
KEYWORDS = {"seq_len": 2048, "global_batch_tokens": 2097152, "cpu_count": 64}
KEYWORDS |= {"gpu_count": 8, "gpu_memory_gib": 80}


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def command(*arguments):
        return main(["plan", *map(str, arguments)]), *capsys.readouterr()

    return command


def test_json_output_matches_the_plan(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3-8b"]))
    pins = ["--zero", "3", "--checkpointing", "--lora-rank", "8", "--no-attention-mask"]
    status, output, errors = run(tmp_path, *BATCH, *NODE, *pins, "--json")
    plan = hwcfg.plan(
        tmp_path, **KEYWORDS, zero=3, checkpointing=True, lora_rank=8, attention_mask=False
    )
    assert (status, errors) == (0, "")
    assert json.loads(output) == {"schema_version": 1, **plan.to_dict()}


@pytest.mark.parametrize(
    ("text", "parameters"),
    [("7", 7e9), ("7B", 7e9), ("1.5b", 1.5e9), ("125M", 125e6), (".5", 5e8)],
)
def test_a_size_may_have_a_suffix(run, text, parameters):
    assert json.loads(run(text, *BATCH, *NODE, "--json")[1])["memory"]["parameters"] == parameters


def test_a_folder_named_like_a_size_is_a_folder(run, tmp_path, monkeypatch):
    (tmp_path / "7B").mkdir()
    (tmp_path / "7B" / "config.json").write_text(json.dumps(CONFIGS["mistral-7b"]))
    monkeypatch.chdir(tmp_path)
    assert "7,241,732,096 parameters" in run("7B", *BATCH, *NODE)[1]


def test_the_page_draws_each_part_to_scale(run):
    status, output, _ = run("1B", *BATCH, *NODE)
    lines = {line.split()[0]: line for line in output.splitlines() if line.strip()}
    plan = hwcfg.plan(1, **KEYWORDS)
    assert status == 0 and "Fits:" in lines
    assert lines["micro_batch"].split()[1] == str(plan.micro_batch)
    for name, size in plan.memory.breakdown.items():
        assert f"{size / 2**30:.2f} GiB" in lines[name]
        drawn = lines[name].count("█") / lines["budget"].count("█")
        assert drawn == pytest.approx(size / plan.budget_bytes, abs=0.03)


def test_a_narrow_ascii_terminal_loses_nothing():
    done = run_hwcfg("plan", "1B", *BATCH, *NODE, env={"COLUMNS": 50, "PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "####" in done.stdout and "\\u" not in done.stdout
    assert "attn_implementation" in done.stdout and "bf16-mixed" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 50


def test_a_plan_that_does_not_fit_exits_with_1(run):
    status, output, _ = run("70B", *BATCH, *NODE)
    assert status == 1
    assert "Does not fit" in output and "GPUs like these" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.json", *BATCH], "absent.json: no such file"),
        (["0", *BATCH], "model must be finite and above zero"),
        (["7", *BATCH, *NODE, "--micro-batch", "3"], "the nearest that can be kept is 2113536"),
        (["7", *BATCH, "--gpu-memory-gib", "nan"], "--gpu-memory-gib must be finite"),
        (["7", "--cpu-count", "0"], "--cpu-count must be from 1"),
        (["7", "--gpu", "{gpu_count}"], "--gpu '{gpu_count}' is not a known card"),
        (["7", "--gpu", "T4", "--gpu-count", "0"], "--gpu-count=0 contradicts --gpu"),
        (["7", "--compare-gpus", "--gpu", "T4"], "--compare-gpus contradicts --gpu"),
    ],
)
def test_a_usage_error_prints_one_line_and_exits_with_2(run, arguments, message):
    status, output, errors = run(*arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_markup_and_escape_codes_in_a_config_are_printed_literally(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "[red]\x1b[2J"}))
    status, _, errors = run(tmp_path, *BATCH, "--method", "formula")
    assert status == 2 and r"[red]\x1b[2J" in errors


def test_every_keyword_but_the_example_is_a_flag(run):
    flags = run("--help")[1]
    for name in inspect.signature(hwcfg.plan).parameters.keys() - {"model", "example"}:
        assert f"-{name.replace('_', '-')}" in flags


@pytest.mark.parametrize("targets", [["q_proj,v_proj"], ["q_proj", "v_proj"], ["q_proj, v_proj"]])
def test_the_recipes_flags_reach_the_plan(run, targets):
    flags = "--optimizer adamw-8bit --loss fused --keep-logits --lora-rank 8 --lora-dropout 0.1"
    flags += " --quantization nf4-double --gpu rtx-4090 --global-batch 32 --json --lora-targets"
    plan = hwcfg.plan(
        "7B",
        optimizer="adamw-8bit",
        loss="fused",
        keep_logits=True,
        lora_rank=8,
        lora_dropout=0.1,
        quantization="nf4-double",
        gpu="4090",
        global_batch=32,
        lora_targets=["q_proj", "v_proj"],
    )
    assert (
        json.loads(run("7B", *flags.split(), *targets)[1]) == {"schema_version": 1} | plan.to_dict()
    )


@pytest.mark.parametrize(("tokens", "sequences"), [("4M", 1024), ("0.5m", 128), ("64K", 16)])
def test_tokens_may_have_a_suffix(run, tokens, sequences):
    output = run("1B", *NODE, "--seq-len", "4k", "--global-batch-tokens", tokens, "--json")[1]
    assert (json.loads(output)["seq_len"], json.loads(output)["global_batch"]) == (4096, sequences)


@pytest.mark.parametrize("tokens", ["4G", "0.3K", "M", "1e6", "9" * 5000])
def test_a_malformed_token_count_is_refused(run, tokens):
    status, _, errors = run("1B", "--global-batch-tokens", tokens)
    assert status == 2 and "such as 4096, 8K or 4M" in errors


def test_a_capture_is_read_once_from_a_pipe():
    capture = DATA / "capture-v1.json"
    done = run_hwcfg("plan", "1M", "--sysroot", "-", "--json", input=capture.read_text())
    assert (
        json.loads(done.stdout)
        == {"schema_version": 1} | hwcfg.plan(0.001, sysroot=capture).to_dict()
    )


@pytest.mark.parametrize("columns", [30, 41, 69])
@pytest.mark.parametrize("flags", [["--gpu", "T4", "--lora-rank", "8"], ["--compare-gpus"]])
def test_a_narrow_page_has_every_word_of_a_wide_one(run, monkeypatch, columns, flags):
    def words(page):
        return {word.strip(",:") for word in page.split() if not set(word) <= set("█▏▎▍▌▋▊▉")}

    arguments = ("70B", *flags, "--attn-implementation", "eager")
    wide = run(*arguments)[1]
    monkeypatch.setenv("COLUMNS", str(columns))
    narrow = run(*arguments)[1]
    assert max(map(len, narrow.splitlines())) <= columns
    assert words(wide) - words(narrow) <= {"GPU"}  # the heading of the column of names


def test_compare_gpus_gives_the_smallest_count_of_each_card_that_can_be_rented(run):
    status, output, _ = run("8B", "--compare-gpus", "--seq-len", "4096", "--tokens", "2B", "--json")
    rows = json.loads(output)["gpus"]
    assert status == 0 and [row["gpu"] for row in rows] == [card.name for card in CARDS]

    def plan(row, gpus, **pins):
        return hwcfg.plan("8B", seq_len=4096, gpu=f"{gpus}x{row['gpu']}", tokens=2e9, **pins)

    for row, card in zip(rows, CARDS, strict=True):
        rentable = [n for n in (1, 2, 4) if n < card.node_gpus]
        rentable += range(card.node_gpus, 1025, card.node_gpus)
        fewest = row["gpu_count"]
        if fewest:
            smallest, found = plan(row, fewest, micro_batch=1), plan(row, fewest)
            assert (smallest.fits, smallest.zero) == (True, row["zero"])
            assert smallest.memory.peak_bytes == row["peak_bytes"]
            assert found.step_seconds == row["step_seconds"]
            assert list(found.run_seconds_range) == row["run_seconds_range"]
        fewer = rentable[: rentable.index(fewest)] if fewest else rentable
        assert not fewer or not plan(row, fewer[-1], micro_batch=1).fits
    assert {None, 1, 2, 4, 8, 16} < {row["gpu_count"] for row in rows}


def test_compare_gpus_shows_times_within_80_columns(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = {
        line[:20].strip(): line[20:].split()
        for line in run("8B", "--compare-gpus", "--tokens", "2B")[1].splitlines()
    }
    assert rows["GPU"][-3:] == ["run", "time", "GPU-hours"]
    assert rows["T4"][1] == "48" and rows["T4"][-1].startswith(">")
    hours = [end / 3600 for end in hwcfg.plan("8B", gpu="B200", tokens=2e9).run_seconds_range]
    assert [*map(float, rows["B200"][-1].split("-"))] == pytest.approx(hours, rel=0.05)


def test_compare_gpus_says_why_a_time_is_missing_and_what_one_assumes(run):
    job = "150B", "--compare-gpus", "--precision", "bf16-true"
    page = " ".join(run(*job)[1].split())
    assert "unknown where the card has no native rate" in page
    assert "GB200, GB300 assume that all the nodes are in one rack" in page
    rows = {row["gpu"]: row for row in json.loads(run(*job, "--json")[1])["gpus"]}
    assert "network" in rows["H100"]["why_not_predicted"]
    assert rows["GB200"]["why_not_predicted"] is None
    assert "one rack" in rows["GB200"]["assumptions"][0]


@pytest.mark.parametrize(
    "job",
    [
        "8B --gpu H100 --keep-logits --no-checkpointing",
        "4B --gpu A100-80GB --trainer dpo",
        "3B --gpu H100 --trainer grpo --lora-rank 8 --global-batch 256",
    ],
)
def test_a_printed_remedy_can_be_pasted_into_the_command(run, monkeypatch, job):
    monkeypatch.setenv("COLUMNS", "400")
    status, page, _ = run(*job.split())
    remedies = [line[4:].partition(" (")[0] for line in page.splitlines() if line[:6] == "  - --"]
    assert status == 1 and remedies
    assert [flags for flags in remedies if run(*job.split(), *flags.split())[0]] == []

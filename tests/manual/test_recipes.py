"""Every Python recipe in the manual runs word for word, and has the outcome that it promises."""

import importlib.util
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from support import REPOSITORY, sim
from support.manual import BLOCKS, OUTCOMES, RECIPES, outcomes_of, run_in
from support.process import run_python

# Packages that a recipe needs without importing them, by a word that appears in its code.
IMPLIED_PACKAGES = {
    "transformers": ("torch", "accelerate"),
    "load_model": ("torch", "transformers", "accelerate"),
    "nf4": ("bitsandbytes",),
}
# Maps a recipe to the recipe that reads its output files, and so must run after it.
FOLLOWED_BY = {"planning.how_do_i_train_with_the_plan": "planning.a_saved_adapter"}


def required_packages(recipe):
    imported = re.findall(r"^(?:import|from) (\w+)", recipe.code, re.MULTILINE)
    implied = (
        package
        for word in IMPLIED_PACKAGES
        if word in recipe.code
        for package in IMPLIED_PACKAGES[word]
    )
    return [*imported, *implied]


@pytest.mark.parametrize("recipe", [r for r in RECIPES if r not in FOLLOWED_BY.values()])
def test_recipe(recipe, tmp_path, monkeypatch):
    names = [recipe, *filter(None, [FOLLOWED_BY.get(recipe)])]
    packages = [package for name in names for package in required_packages(RECIPES[name])]
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # otherwise OpenMP spins on a busy machine
    # Importing torch takes longer than most recipes do, so a fork server imports it once for all of
    # them. The recipes for bind() depend on the import order, so they get a new interpreter.
    use_fork_server = (
        "torch" in packages and sys.platform == "linux" and not recipe.startswith("binding")
    )
    if use_fork_server:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "transformers.trainer", "peft"])
        with ProcessPoolExecutor(1, context) as process:
            process.submit(run_in, tmp_path, names).result(timeout=900)
        return
    paths = [str(REPOSITORY / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(paths)}
    done = run_python("-m", "support.manual", *names, cwd=tmp_path, env=env, timeout=900)
    assert done.returncode == 0, done.stderr


def test_the_streaming_recipe_on_a_simulated_gpu():
    code = RECIPES["gpu_weights.stream_a_model_that_does_not_fit"].code
    code += "print(dispatcher.num_gpu_layers())"
    done = run_python("-c", code, env=sim.environment([sim.H100], runtime=True))
    assert (done.stdout, done.stderr) == ("4\n", "")


def test_every_recipe_has_an_outcome_or_an_assertion():
    assert {block.language for block in BLOCKS} <= {"python", "sh", "text", "json"}
    unchecked = [r for r in RECIPES.values() if not r.outcome() and "assert " not in r.code]
    assert [str(recipe) for recipe in unchecked] == []


def test_every_outcome_has_its_recipe():
    """Outcomes are named after headings, so rewording a heading could leave one uncalled."""
    outcomes = {
        f"{path.stem}.{name}"
        for path in OUTCOMES.glob("*.py")
        for name, value in outcomes_of(path.stem).items()
        if getattr(getattr(value, "__code__", None), "co_filename", None) == str(path)
        and not name.startswith("_")
    }
    assert outcomes - RECIPES.keys() == set()

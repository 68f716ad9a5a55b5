"""Every Python recipe in the manual runs word for word, and has the outcome that it promises."""

import importlib.util
import os
import re

import pytest

from support import REPOSITORY, sim
from support.manual import BLOCKS, OUTCOMES, RECIPES, outcomes_of
from support.process import run_python

# What a recipe needs without importing it.
IMPLIED = {"transformers": ("torch", "accelerate"), "nf4": ("bitsandbytes",)}
# A recipe, and the one that uses the files which it leaves.
GOES_ON_WITH = {"planning.how_do_i_train_with_the_plan": "planning.a_saved_adapter"}


def needs(recipe):
    imported = re.findall(r"^(?:import|from) (\w+)", recipe.code, re.MULTILINE)
    implied = (package for word in IMPLIED if word in recipe.code for package in IMPLIED[word])
    return [*imported, *implied]


@pytest.mark.parametrize("recipe", [r for r in RECIPES if r not in GOES_ON_WITH.values()])
def test_recipe(recipe, tmp_path):
    names = [recipe, *filter(None, [GOES_ON_WITH.get(recipe)])]
    for package in (package for name in names for package in needs(RECIPES[name])):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    paths = [str(REPOSITORY / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    # On a busy machine, OpenMP's threads spin for one another.
    env = {"PYTHONPATH": os.pathsep.join(paths), "OMP_WAIT_POLICY": "passive"}
    done = run_python("-m", "support.manual", *names, cwd=tmp_path, env=env, timeout=900)
    assert done.returncode == 0, done.stderr


def test_the_streaming_recipe_on_a_simulated_gpu():
    code = RECIPES["gpu_weights.stream_a_model_that_does_not_fit"].code
    code += "print(dispatcher.num_gpu_layers())"
    done = run_python("-c", code, env=sim.environment([sim.H100], runtime=True))
    assert (done.stdout, done.stderr) == ("4\n", "")


def test_no_recipe_escapes():
    assert {block.language for block in BLOCKS} <= {"python", "sh", "text", "json"}
    unchecked = [r for r in RECIPES.values() if not r.outcome() and "assert " not in r.code]
    assert [str(recipe) for recipe in unchecked] == []


def test_every_outcome_has_its_recipe():
    """A heading that is reworded must not leave its outcome behind, never to be called."""
    outcomes = {
        f"{path.stem}.{name}"
        for path in OUTCOMES.glob("*.py")
        for name, value in outcomes_of(path.stem).items()
        if getattr(getattr(value, "__code__", None), "co_filename", None) == str(path)
        and not name.startswith("_")
    }
    assert outcomes - RECIPES.keys() == set()

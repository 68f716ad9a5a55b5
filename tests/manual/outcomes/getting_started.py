"""What the recipe of docs/getting-started.md must lead to."""

import os


def step_4_use_the_plan_in_your_training_script(recipe):
    arguments = recipe.plan.hf_args()
    assert arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"] == 32
    assert recipe.output.startswith(f"0 {recipe.plan.device}")
    assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == ("0", "1")

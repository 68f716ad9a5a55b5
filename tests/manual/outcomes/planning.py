"""What the recipes of docs/planning.md must lead to."""

import os


def how_do_i_train_with_the_plan(recipe):
    import torch

    plan, trainer = recipe.plan, recipe.trainer
    # One step took all eight samples, and so made a whole epoch.
    assert trainer.get_total_train_batch_size(trainer.args) == plan.global_batch == 8
    assert (trainer.state.global_step, trainer.state.epoch) == (1, 1)
    assert recipe.model.get_nb_trainable_parameters()[0] == plan.memory.trainable_parameters
    assert recipe.model.base_model.model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert trainer.args.eval_batch_size == plan.eval_batch
    trained, evaluated = trainer.state.log_history[-2:]
    assert evaluated["eval_loss"] < trained["train_loss"]
    assert os.path.exists("adapter/adapter_model.safetensors")


def a_saved_adapter(recipe):
    assert recipe.plan.lora_rank == 16 and recipe.model.base_model.model.is_loaded_in_4bit
    # A new adapter's second matrices are all zeros.
    assert all(p.any() for name, p in recipe.model.named_parameters() if "lora_B" in name)

"""What the recipes of docs/trl.md must lead to."""


def planning_for_trl(recipe):
    plan, trainer = recipe.plan, recipe.trainer
    assert (trainer.state.global_step, trainer.state.epoch) == (1, 1)
    assert trainer.model.get_nb_trainable_parameters()[0] == plan.memory.trainable_parameters
    assert {len(sample["input_ids"]) for sample in trainer.train_dataset} == {plan.seq_len}

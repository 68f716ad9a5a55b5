"""How FSDP1 differs from FSDP2.

Plans never use FSDP1. It is here because some of the published runs that grade the estimates did,
and estimate_memory() allows for it unless it is given `fsdp_version=2`.
"""

from collections.abc import Iterator

from hwcfg._cost.fsdp2 import Fsdp2
from hwcfg._cost.fsdp_schedule import Schedule, ShardedMoment
from hwcfg._cost.terms import Term


class Fsdp1(Fsdp2):
    """The strategy for `fsdp_version=1`, and for None, which must cover what FSDP2 needs too."""

    def _pads(self) -> bool:
        """FSDP1 flattens each unit into one tensor, and so pads next to nothing."""
        return self._workload.fsdp_version is None

    def _retains_inputs(self) -> bool:
        """Whether every layer's input, and that input's gradient, live until backward ends.

        FSDP1 puts a hook on a frozen unit's input in order to reshard the unit. If a reentrant
        checkpoint wraps the unit, as in transformers 4.48, the hook keeps both tensors alive.
        """
        return bool(self._workload.recipe.lora_rank and self._workload.checkpointing)

    def _schedule(self, schedule: Schedule) -> list[ShardedMoment]:
        moments = schedule.sharded_moments()
        if not self._retains_inputs():
            return moments
        # The retained tensors peak in the bottom layer. The embedding and the tail are in FSDP1's
        # root unit, which stays gathered.
        retained = 2 * (schedule.tail - 1) * schedule.kept_per_layer
        gathered = schedule.all_units.gathered_bytes
        if schedule.reshard:
            gathered = sum(schedule.unit(i).gathered_bytes for i in (-1, 0, schedule.tail))
        for moment in schedule.backward_moments(0):
            fuller = moment._replace(activations=moment.activations + retained)
            moments.append(ShardedMoment(fuller, gathered, 0, moment.gradient_elements))
        return moments

    def during_loading(self) -> list[Term]:
        """FSDP1 frees each unit of the whole model as it makes that unit's shard."""
        terms = super().during_loading()
        return terms[:1] if self._workload.fsdp_version == 1 else terms

    def assumptions(self) -> Iterator[str]:
        yield from super().assumptions()
        if self._retains_inputs():
            yield (
                "FSDP1 may keep each checkpointed layer's input and its gradient until backward "
                "ends; fsdp_version=2 leaves that out"
            )

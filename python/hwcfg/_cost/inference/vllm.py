"""What vLLM holds on each GPU: its part of the weights, its own overhead, and a cache of blocks.

The rules are from the source of vLLM 0.19 and 0.36. Where those differ, the costlier one is used.
"""

from collections import Counter
from typing import NamedTuple

from hwcfg._base.units import GIB
from hwcfg._cost.inference.weights import ModelWeights, Weight, total_held
from hwcfg._model.decoder_stack import LayerCache
from hwcfg._model.description import Parameter

_MIB = 1 << 20
_BLOCK_TOKENS = 64
_BATCHES_IN_FLIGHT = 2  # The scheduler prepares one batch while the GPU runs another.
# For prefix caching, a request holds a copy of its recurrent state beside the one in use, and may
# hold a checkpoint of it. A model without any attention holds only the one.
_BLOCKS_FOR_A_STATE = 3
_LATENT_PREFILL_TOKENS = 64 << 10  # It expands so many tokens' latent keys at a time.
_MXFP4_HIDDEN_MULTIPLE, _EXPERT_WIDTH_MULTIPLE = 256, 128
# The projections into the latent space and the routers are whole on every GPU.
_REPLICATED = (
    *("q_a_proj", "kv_a_proj_with_mqa", "fc1_latent_proj", "fc2_latent_proj"),
    *("gate", "router", "shared_expert_gate"),
)
_KEYS_AND_VALUES, _FUSED_QKV = ("k_proj", "v_proj"), ("qkv_proj", "query_key_value")

# These three are the largest that the startup logs of vLLM 0.19 on H100s show, rounded up.
_SAMPLER_BYTES_PER_LOGIT = 12.6  # beside the logits themselves
_OUTSIDE_TORCH_BYTES = 270 * _MIB
_OUTSIDE_TORCH_WITH_NCCL_BYTES = 2300 * _MIB
# No published log gives these two. CUDA graphs have counted against the budget since vLLM 0.21.
_GRAPH_BYTES_PER_LAYER = 20 * _MIB
_TOWER_ACTIVATION_BYTES = 4 * GIB


class Scheduler(NamedTuple):
    """vLLM's limits on one batch. It reserves memory for a batch that reaches both."""

    max_num_seqs: int
    max_num_batched_tokens: int


def default_scheduler(card_name: str, total_bytes: int) -> Scheduler:
    """Returns what `vllm serve` chooses for a card."""
    if total_bytes >= 160 * GIB:
        return Scheduler(1024, 16384)
    if total_bytes >= 70 * GIB and "a100" not in card_name.lower():
        return Scheduler(1024, 8192)
    return Scheduler(256, 2048)


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def _last_name(parameter: Parameter) -> str:
    return parameter.module.rpartition(".")[2]


class VllmMemory:
    """One GPU's part of a model that tensor parallelism splits over `gpu_count` of them.

    Attributes:
        weight_bytes: The weights, with the rotary embedding's table.
        block_bytes: One block of the cache, which serves one group of layers.
        block_tokens: The most tokens that a block holds.
        has_state: Whether any layer keeps a recurrent state.
    """

    def __init__(
        self,
        weights: ModelWeights,
        gpu_count: int,
        *,
        kv_itemsize: int,
        rotary_rows: int,
        is_mxfp4: bool,
        pads_experts: bool,
    ) -> None:
        """`pads_experts` says that the GPUs' kernels pad even experts that are not quantized."""
        self._weights, self._stack, self._gpu_count = weights, weights.stack, gpu_count
        self._kv_itemsize, self._pads_experts = kv_itemsize, pads_experts
        self._is_mxfp4 = is_mxfp4
        caches = weights.caches
        self._key_heads = max((c.key_heads for c in caches if c.token_bytes), default=gpu_count)

        # Layers that keep the same things form groups of one size, of which the last is padded.
        kinds: Counter[LayerCache] = Counter()
        for cache, layers in caches.items():
            own = self._own_cache(cache)
            if own.token_bytes:
                kinds[LayerCache(own.token_bytes + own.index_bytes, window=own.window)] += layers
            if own.state_bytes:
                kinds[LayerCache(state_bytes=own.state_bytes)] += layers
        fewest, most = min(kinds.values()), max(kinds.values())
        group_size = most if most < 1.5 * fewest else fewest
        self._kinds, self._group_size = kinds, group_size
        # Every layer's page has one size, which must be enough for a whole recurrent state.
        state_bytes = max(kind.state_bytes for kind in kinds)
        token_bytes = max(kind.token_bytes for kind in kinds)
        page = _BLOCK_TOKENS * token_bytes
        self._page_bytes = _round_up(max(state_bytes, page), page or 1)
        self.block_bytes = group_size * self._page_bytes
        self.block_tokens = self._page_bytes // token_bytes if token_bytes else 0
        self.has_state = state_bytes > 0

        head_bytes = max(cache.token_bytes // cache.key_heads for cache in caches) // 2
        self.weight_bytes = (
            sum(weights.per_layer(self._own_bytes))
            + sum(self._own_bytes(w) for w in weights.outer if not w.parameter.tied)
            + total_held(weights.towers)
            + (0 if self._stack.latent_width else rotary_rows * head_bytes)
        )

    def _own_cache(self, cache: LayerCache) -> LayerCache:
        """A GPU has at least one whole key head, so surplus GPUs hold copies."""
        elements, heads = cache.token_bytes // self._weights.itemsize, cache.key_heads
        if elements and self._stack.latent_width and heads == self._stack.attention_heads:
            elements, heads = self._stack.latent_width, 1  # Older transformers cache it expanded.
        token_bytes = self._kv_itemsize * elements // min(heads, self._gpu_count)
        state_bytes = -(-cache.state_bytes // self._gpu_count)
        return cache._replace(token_bytes=token_bytes, key_heads=1, state_bytes=state_bytes)

    def _own_bytes(self, weight: Weight) -> int:
        parameter, name, gpus = weight.parameter, _last_name(weight.parameter), self._gpu_count
        if parameter.role == "other" or name in _REPLICATED or name == "wpe":
            return weight.read_bytes
        if parameter.role == "experts":
            return int(weight.read_bytes * self._padding_of(weight)) // gpus
        key_copies = max(gpus // self._key_heads, 1)
        if name in _KEYS_AND_VALUES:
            return weight.read_bytes * key_copies // gpus
        if name in _FUSED_QKV and (heads := self._stack.attention_heads):
            keys = 2 * self._key_heads
            return weight.read_bytes * (heads + keys * key_copies) // (heads + keys) // gpus
        return weight.read_bytes // gpus

    def _padding_of(self, experts: Weight) -> float:
        """Returns the factor by which the kernels pad a stack of experts."""
        stacks = [stack for _, stack in self._weights.model.expert_stacks]
        down = min(stacks, key=lambda stack: stack.elements)
        is_gated = any(stack.elements > down.elements for stack in stacks)
        hidden = padded_hidden = self._stack.hidden_size
        if experts.encoding and self._is_mxfp4:
            padded_hidden = _round_up(hidden, _MXFP4_HIDDEN_MULTIPLE)
        elif experts.encoding or (is_gated and not self._pads_experts):
            return 1
        outputs, inputs = down.shape[1:]
        width = -(-(outputs if inputs == hidden else inputs) // self._gpu_count)
        return padded_hidden * _round_up(width, _EXPERT_WIDTH_MULTIPLE) / (hidden * width)

    def activation_bytes(self, scheduler: Scheduler) -> int:
        """Returns the peak of the dummy batch that vLLM runs to see how much room is left."""
        weights, itemsize = self._weights, self._weights.itemsize
        hidden_bytes = itemsize * self._stack.hidden_size
        layer_bytes = max(weights.per_layer(self._output_bytes))
        tokens = scheduler.max_num_batched_tokens
        forward = tokens * (layer_bytes + 4 * hidden_bytes)
        logits = scheduler.max_num_seqs * weights.model.vocabulary
        sampling = int(logits * (_SAMPLER_BYTES_PER_LOGIT + itemsize)) + 2 * tokens * hidden_bytes
        towers = _TOWER_ACTIVATION_BYTES if weights.towers else 0
        expanding = [w for w in weights.kinds[0] if _last_name(w.parameter) == "kv_b_proj"]
        latent = _LATENT_PREFILL_TOKENS * sum(map(self._output_bytes, expanding))
        return max(forward, sampling, towers) + latent

    def _output_bytes(self, weight: Weight) -> int:
        """Returns one token's output from a matrix, on this GPU."""
        size, model = weight.itemsize * weight.outputs, self._weights.model
        if weight.parameter.role == "experts":
            return size * (model.experts_per_token or model.experts)
        return size // self._gpu_count

    @property
    def overhead_bytes(self) -> int:
        """What vLLM takes outside torch's allocator, and its CUDA graphs."""
        outside = _OUTSIDE_TORCH_BYTES if self._gpu_count == 1 else _OUTSIDE_TORCH_WITH_NCCL_BYTES
        return outside + _GRAPH_BYTES_PER_LAYER * len(self._stack.layers)

    def blocks_per_request(self, context: int, scheduler: Scheduler) -> int:
        """Returns the most blocks that a request of this length holds at once."""
        blocks = 0
        for kind, layers in self._kinds.items():
            own = _BLOCKS_FOR_A_STATE if self.block_tokens else 1
            if kind.token_bytes:
                tokens_per_block, tokens = self._page_bytes // kind.token_bytes, context
                if kind.window:  # Blocks are freed only after the batches that still need them.
                    in_flight = _BATCHES_IN_FLIGHT * scheduler.max_num_batched_tokens
                    tokens = min(kind.window - 1 + in_flight, context) + tokens_per_block
                own = -(-tokens // tokens_per_block)
            blocks += own * -(-layers // self._group_size)
        return blocks

    def bytes_read(self, prompt_len: int) -> int:
        """Returns what this GPU reads for the token after one prompt."""
        weights = self._weights

        cache = sum(
            layers * self._own_cache(cache).bytes_read_at(prompt_len)
            for cache, layers in weights.caches.items()
        )
        in_layers, outside = weights.bytes_read(self._own_bytes)
        return sum(in_layers) + outside + cache

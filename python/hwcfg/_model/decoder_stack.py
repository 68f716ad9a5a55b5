"""The layers of a model that generates text, each by itself, with the cache that it keeps."""

from typing import NamedTuple

from hwcfg._model.description import Parameter

MOST_LAYERS = 4096


class LayerCache(NamedTuple):
    """What one layer keeps for one sequence, from one generated token to the next.

    Attributes:
        token_bytes: The keys and values of a token, or their latent form.
        key_heads: The heads among which `token_bytes` is divided. Latent attention has one.
        window: The most tokens that it keeps, if it has a sliding window.
        state_bytes: A recurrent or convolutional state, whose size is the same at any length.
        index_bytes: What it keeps for every token beside the keys, whatever its window: the keys of
            an indexer, or a token's part of a compressed group.
        compresses: Whether it compresses groups of tokens. `state_bytes` then has the last group.
    """

    token_bytes: int = 0
    key_heads: int = 1
    window: int | None = None
    state_bytes: int = 0
    index_bytes: int = 0
    compresses: bool = False

    def bytes_at(self, tokens: int) -> int:
        """Returns its size once it has generated up to this length."""
        keys = self.token_bytes * min(tokens, self.window or tokens)
        return keys + self.index_bytes * tokens + self.state_bytes

    def bytes_read_at(self, tokens: int) -> int:
        """Returns the least that the next token reads. An indexer lets it skip most of the keys."""
        return 0 if self.index_bytes else self.bytes_at(tokens)

    def bytes_after_prompt(self, tokens: int) -> int:
        """In transformers, a window is a view of the whole prompt's keys until the next token."""
        return (self.token_bytes + self.index_bytes) * tokens + self.state_bytes


class DecoderLayer(NamedTuple):
    """One layer. The names of its parameters' modules start within it, as "mlp.up_proj" does."""

    name: str
    parameters: tuple[Parameter, ...]
    cache: LayerCache


class DecoderStack(NamedTuple):
    """A model as its generation sees it.

    Attributes:
        layers: The decoder's layers, in order.
        first_layer: The number that a Moment has for the first of them.
        outer: The embeddings, the last norm and the head.
        towers: The parameters of any vision or audio tower, which only a prompt passes through.
        outer_modules: The names that hold all that is in no layer, or None if it is not known what
            transformers calls this model's modules.
        attention_heads: The query heads of a layer, or None if it is not known that it has any.
        latent_width: The elements to which latent attention compresses a token, or 0.
    """

    layers: tuple[DecoderLayer, ...]
    first_layer: int
    outer: tuple[Parameter, ...]
    towers: tuple[Parameter, ...]
    outer_modules: tuple[str, ...] | None
    attention_heads: int | None
    latent_width: int = 0

    @property
    def hidden_size(self) -> int:
        return next(p.shape[1] for p in self.outer if p.role in ("head", "embedding"))

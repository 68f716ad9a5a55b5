"""Each weight of a language model, with the encoding in which a device holds it."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hwcfg._model.description import Parameter
from hwcfg._model.language_model import LanguageModel
from hwcfg._model.weight_formats import Encoding


class Weight(NamedTuple):
    parameter: Parameter
    itemsize: int  # of the model's dtype
    encoding: Encoding | None = None

    @property
    def read_bytes(self) -> int:
        """The size of the tensor, even if it is another parameter's too."""
        if self.encoding:
            return self.encoding.bytes_of(self.parameter.shape)
        return self.itemsize * self.parameter.elements

    @property
    def held_bytes(self) -> int:
        return 0 if self.parameter.tied else self.read_bytes

    @property
    def outputs(self) -> int:
        """The most elements that a layer's matrix, or one expert's, makes for a token."""
        _, role, shape, *_ = self.parameter
        if role == "experts":  # Some models store their stacks transposed.
            return max(shape[1:])
        return shape[0] if role == "linear" else 0


def total_held(weights: Iterable[Weight]) -> int:
    return sum(weight.held_bytes for weight in weights)


class ModelWeights:
    """A model's weights in one dtype.

    Attributes:
        stack: The model's layers.
        outer, towers: The weights of the stack's parameters of those names. A tower is taken to be
            unquantized, as it nearly always is.
        kinds: The weights of each layer that differs from the others.
        in_layers: The weights of all those kinds together.
        layer_bytes: The size of each layer's weights.
        outer_bytes: The size of all the other weights.
        caches: Each kind of cache, with the number of layers that have it.
    """

    def __init__(self, model: LanguageModel, itemsize: int, *, expanded: bool = False) -> None:
        """`expanded` says that the engine converts quantized weights to the dtype."""
        self.model, self.itemsize, self._expanded = model.description, itemsize, expanded
        self.stack = stack = model.description.decoder_stack(itemsize)
        self._format = model.weight_format
        self.outer = [self._weight(p.module, p) for p in stack.outer]
        self.towers = [Weight(parameter, itemsize) for parameter in stack.towers]
        self.kinds: list[list[Weight]] = []
        self._layer_kinds: list[int] = []
        count, numbers = len(stack.layers), dict[object, int]()
        formats = self._format.about_layers(count) if self._format else [None] * count
        for (name, parameters, _), own_format in zip(stack.layers, formats, strict=True):
            number = numbers.setdefault((id(parameters), own_format), len(numbers))
            if number == len(self.kinds):
                self.kinds.append([self._weight(f"{name}.{p.module}", p) for p in parameters])
            self._layer_kinds.append(number)
        self.in_layers = [weight for kind in self.kinds for weight in kind]
        self.layer_bytes = self.per_layer(lambda weight: weight.held_bytes)
        self.outer_bytes = total_held(self.outer) + total_held(self.towers)
        self.caches = Counter(layer.cache for layer in stack.layers)

    def _weight(self, name: str, parameter: Parameter) -> Weight:
        encoding = None
        if self._format and not parameter.tied:
            encoding = self._format.encoding_of(name, parameter)
        if encoding and self._expanded:  # The scales may stay, in the dtype.
            scale_bytes = max(encoding.scale_bytes, self.itemsize)
            encoding = encoding._replace(bits=8 * self.itemsize, scale_bytes=scale_bytes)
        return Weight(parameter, self.itemsize, encoding)

    def per_layer(self, size_of: Callable[[Weight], int]) -> list[int]:
        """Returns for each layer the sum of a size over its weights."""
        sums = [sum(map(size_of, weights)) for weights in self.kinds]
        return [sums[kind] for kind in self._layer_kinds]

    @property
    def is_quantized(self) -> bool:
        return not self._expanded and any(w.encoding for w in self.in_layers)

    def bytes_read(self, size_of: Callable[[Weight], int]) -> tuple[list[int], int]:
        """Returns what one token of text reads in each layer, and outside the layers.

        Where that is in doubt, a weight counts as unread, so that a ceiling from this errs high.
        """

        def read(weight: Weight) -> int:
            module, role, shape, *_ = weight.parameter
            if role == "experts":
                return size_of(weight) * (self.model.experts_per_token or 1) // shape[0]
            is_routed = "expert" in module and "shared" not in module
            return size_of(weight) if role in ("linear", "head") and not is_routed else 0

        def is_for_images(weights: list[Weight]) -> bool:
            return any(weight.parameter.module.startswith("cross_attn") for weight in weights)

        sums = [0 if is_for_images(kind) else sum(map(read, kind)) for kind in self.kinds]
        return [sums[kind] for kind in self._layer_kinds], sum(map(read, self.outer))


def weights_of(model: LanguageModel, itemsize: int, *, expanded: bool = False) -> ModelWeights:
    key = "weights", itemsize, expanded, model.weight_format
    return model.description.memoized(key, lambda: ModelWeights(model, itemsize, expanded=expanded))

"""One sample's inputs, from what a transformers model's forward takes."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hwcfg._model.tracing.parameters import predicts_tokens
from hwcfg._model.tracing.weightless import (
    Refused,
    Untraceable,
    constant,
    mapped,
    unknown,
)

TEXT_BESIDE_MEDIA = 2  # the fewest tokens of text in a sample with an image or a sound
_IMAGE_SIDE, _FREE_IMAGE_SIDE = 224, 448
# The defaults of the image processors in transformers 5.27, which a config does not hold. DETR's
# scales an image's longer side to 1333 at most, and pads a batch of upright and wide ones square.
_DETECTION_SIDE, _REAL_TIME_DETECTION_SIDE, _SEGMENTATION_SIDE = 1333, 640, 512
_MOST_POOLED_TOKENS = 280  # Gemma 4's
_MOST_GRID_TOKENS = 16_384  # in Qwen-VL's published processors, the most of any
# Where an image is cut into tiles, the most of those, with the small copy of the whole.
_MOST_TILES = {
    "llama4": 17,
    **dict.fromkeys(("aya_vision", "cohere2_vision", "internvl", "qianfan_ocr"), 13),
}
_LARGEST_IMAGE = "a sample has one image of the largest size that seq_len and its processor allow"
_AUDIO_SECONDS, _SAMPLE_RATE, _FRAME_RATE, _LETTER_RATE = 10, 16_000, 100, 15
_CHOICES = 4


class Sample(NamedTuple):
    """Tensors here are a batch of one. Floating ones are on the meta device."""

    inputs: dict[str, Any]
    assumptions: tuple[str, ...] = ()


def batch_of(sample: Sample, size: int, dtype: torch.dtype, count: Callable[[Any], Any]) -> Any:
    """Call it during a trace. `count` puts a tensor on the tape."""
    made: dict[int, Any] = {}  # labels are often the very tensor of the token ids

    def repeated(tensor: torch.Tensor) -> Any:
        if id(tensor) not in made:
            shape = (size * tensor.shape[0], *tensor.shape[1:])
            if tensor.is_floating_point():
                made[id(tensor)] = count(unknown(shape, dtype))
            else:
                one = constant(tensor, from_example=True)
                made[id(tensor)] = one.repeat(size, *[1] * (len(shape) - 1))
        return made[id(tensor)]

    return mapped(repeated, sample.inputs)


def _floats(*shape: int) -> torch.Tensor:
    return torch.empty(1, *shape, device="meta")


def _whole(*shape: int, value: int = 0) -> torch.Tensor:
    return torch.full((1, *shape), value, dtype=torch.long, device="cpu")


def _first(config: Any, *names: str, default: Any = None) -> Any:
    return next((v for name in names if (v := getattr(config, name, None)) is not None), default)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


class Inputs:
    """Makes samples for a transformers model."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config
        self._name = type(model).__name__
        self._takes = inspect.signature(model.forward).parameters.keys()
        main = model.main_input_name
        self._main = main if isinstance(main, str) else main[0]
        self.reads_text = "input_ids" in self._takes and (
            self._main == "input_ids" or "text_config" in self._config.sub_configs
        )
        self.needs_seq_len = self.reads_text or predicts_tokens(model)
        self.image_token = _first(self._config, "image_token_id", "image_token_index")
        self.audio_token = _first(self._config, "audio_token_id", "audio_token_index")

    def media(self, growth: float = 1) -> list[Sample]:
        """The image or the sound of a sample, in each of the forms that this model may take.

        An image of any size, or of several tiles, has up to `growth` times the smallest's area.
        """
        config = self._config
        absent = {name for name in config.sub_configs if getattr(config, name, None) is None}
        if "pixel_values" in self._takes and "vision_config" not in absent:
            return self._images(growth)
        if self._takes & {"input_features", "input_values"} and "audio_config" not in absent:
            return [self._sound()]
        if not self.reads_text:
            raise Untraceable(f"its input is {self._main!r}, so it needs example")
        return []

    def _usual_side(self, tower: Any) -> Any:
        if not self.reads_text and "pixel_mask" in self._takes:
            is_real_time = hasattr(tower, "anchor_image_size")
            side = _REAL_TIME_DETECTION_SIDE if is_real_time else _DETECTION_SIDE
            return _first(tower, "image_size", default=side)
        # Segformer's published configs still give the size that its encoder was pretrained on.
        if self._name.endswith("SemanticSegmentation") and not hasattr(tower, "patch_size"):
            return max(*_pair(_first(tower, "image_size", default=0)), _SEGMENTATION_SIDE)
        return _first(tower, "image_size", default=_IMAGE_SIDE)

    def _free_size(self, tower: Any, patch: int, growth: float) -> tuple[int, int] | None:
        """The height and the width, for a tower that takes an image of any size."""
        if not self.reads_text:
            return None
        merged = patch * _first(tower, "spatial_merge_size", "pooling_kernel_size", default=2)
        if "image_grid_thw" in self._takes:
            most = _MOST_GRID_TOKENS
        elif "image_position_ids" in self._takes:
            most = _MOST_POOLED_TOKENS
        elif "image_sizes" in self._takes and tower.model_type == "pixtral":
            most = (tower.image_size // merged) ** 2
        else:
            return None
        cells = max(min(int(math.ceil(_FREE_IMAGE_SIDE / merged) ** 2 * growth), most), 1)
        square = math.isqrt(cells)
        rows = max(range(square, square // 2, -1), key=lambda rows: cells // rows * rows)
        return rows * merged, cells // rows * merged

    def _images(self, growth: float) -> list[Sample]:
        config, takes = self._config, self._takes
        tower = _first(config, "vision_config", "encoder", default=config)
        channels = _first(tower, "num_channels", "in_channels", "in_chans", default=3)
        patch = _pair(_first(tower, "patch_size", default=16))[0]
        free = self._free_size(tower, patch, growth)
        height, width = free or _pair(self._usual_side(tower))
        said = _LARGEST_IMAGE if free else f"a sample has one image of {height} by {width} pixels"
        rows, columns, image = height // patch, width // patch, (channels, height, width)

        forms: list[dict[str, Any]]
        if "image_grid_thw" in takes:
            size = channels * _first(tower, "temporal_patch_size", default=1) * patch**2
            grid = torch.tensor([[1, rows, columns]], device="cpu")
            forms = [{"pixel_values": _floats(rows * columns, size)[0], "image_grid_thw": grid}]
        elif "image_position_ids" in takes:
            places = torch.cartesian_prod(*(torch.arange(n, device="cpu") for n in (rows, columns)))
            patches = _floats(rows * columns, channels * patch**2)
            forms = [{"pixel_values": patches, "image_position_ids": places[None]}]
        elif "image_patches" in takes:
            forms = [{"pixel_values": _floats(rows * columns, channels * patch**2)}]
        elif "aspect_ratio_ids" in takes:
            tiles = tower.max_num_tiles
            ratios = {
                "aspect_ratio_ids": _whole(1, value=1),
                "aspect_ratio_mask": _whole(1, tiles, value=1),
            }
            forms = [{"pixel_values": _floats(1, tiles, *image), **ratios}]
        elif frames := _first(tower, "num_frames") if not self.reads_text else None:
            said = f"a sample has {frames} frames of {height} by {width} pixels"
            forms = [{"pixel_values": _floats(frames, *image)}]
        elif pinpoints := _first(config, "image_grid_pinpoints"):
            # The image is cut into tiles, which follow a small copy of the whole.
            sizes = {1 + math.prod(size) // (height * width): size for size in pinpoints}
            tiles = max(count for count in sizes if count <= growth * min(sizes))
            said, size = _LARGEST_IMAGE, sizes[tiles]
            sized = {"image_sizes": torch.tensor([size], device="cpu")}
            forms = [{"pixel_values": _floats(tiles, *image)} | sized]
        elif most := _MOST_TILES.get(config.model_type):
            said = _LARGEST_IMAGE
            forms = [{"pixel_values": _floats(min(int(growth), most), *image)[0]}]
        else:
            forms = [{"pixel_values": _floats(*image)}, {"pixel_values": _floats(1, *image)}]
            if "image_sizes" in takes:
                sized = forms[0] | {"image_sizes": torch.tensor([[height, width]], device="cpu")}
                forms.insert(tower.model_type != "pixtral", sized)
        return [Sample(form, (said,)) for form in forms]

    def _sound(self) -> Sample:
        config = _first(
            self._config, "audio_config", "encoder_config", "encoder", default=self._config
        )
        seconds, bins = _AUDIO_SECONDS, _first(config, "num_mel_bins")
        frames = seconds * _FRAME_RATE
        if "input_features" not in self._takes:
            if bins and (frames := _first(config, "max_length")):  # a spectrogram transformer's
                seconds, inputs = frames / _FRAME_RATE, {"input_values": _floats(frames, bins)}
            else:
                inputs = {"input_values": _floats(seconds * _SAMPLE_RATE)}
        elif bins and (positions := _first(config, "max_source_positions")):
            frames = 2 * positions  # Whisper's encoder takes this length and no other
            seconds, inputs = frames / _FRAME_RATE, {"input_features": _floats(bins, frames)}
            masks = self._takes & {"feature_attention_mask", "input_features_mask"}
            inputs |= {name: _whole(frames, value=1) for name in sorted(masks)}
        elif stacked := _first(config, "feature_projection_input_dim"):  # two frames in each row
            inputs = {"input_features": _floats(frames // 2, stacked)}
        else:
            bins = bins or _first(config, "input_feat_per_channel", "input_dim", default=80)
            inputs = {"input_features": _floats(frames, bins)}
        return Sample(inputs, (f"a sample has {seconds:g} s of sound",))

    def sample(self, media: Sample, placeholders: int, seq_len: int, *, padded: bool) -> Sample:
        """`placeholders` is the number of tokens that stand for the image or the sound."""
        inputs, said = dict(media.inputs), list(media.assumptions)
        if self.reads_text:
            inputs |= self._text(media, placeholders, seq_len, padded)
            if placeholders and said[-1] != _LARGEST_IMAGE:
                said[-1] += f", which takes {placeholders} of its seq_len tokens"
        if self._config.is_encoder_decoder and self.needs_seq_len:
            sides = "the encoder and the decoder each get" if self.reads_text else "its text has"
            said.append(f"{sides} seq_len tokens")
        if not self.needs_seq_len:
            said.append("seq_len does not apply")
        targets = self._targets(inputs, seq_len, said)
        return Sample(
            inputs | {k: v for k, v in targets.items() if k in self._takes or k == "labels"},
            tuple(said),
        )

    def _tokens(self, length: int) -> torch.Tensor:
        text = self._config.get_text_config()
        special = [v for c in (self._config, text) for k, v in vars(c).items() if "token_i" in k]
        return _whole(length, value=next(n for n in range(3, 99) if n not in special))

    def _text(self, media: Sample, placeholders: int, length: int, padded: bool) -> dict[str, Any]:
        if placeholders and placeholders + TEXT_BESIDE_MEDIA > length:
            raise Refused(
                f"seq_len={length} is too short: a sample's "
                f"{'image' if 'pixel_values' in media.inputs else 'sound'} "
                f"alone takes {placeholders} tokens"
            )
        ids = self._tokens(length)
        inputs = {"input_ids": ids}
        end = _first(self._config.get_text_config(), "eos_token_id")
        if isinstance(end, int) and length > 1:  # some classifiers read their answer there
            ids[0, -2] = end
        if placeholders:
            is_image = "pixel_values" in media.inputs
            ids[0, :placeholders] = self.image_token if is_image else self.audio_token
            kinds = _whole(length)
            kinds[0, :placeholders] = 1
            inputs |= {
                n: kinds for n in ("token_type_ids", "mm_token_type_ids") if n in self._takes
            }
        if "aspect_ratio_mask" in media.inputs:
            tiles = media.inputs["aspect_ratio_mask"].shape[1:]
            inputs["cross_attention_mask"] = _whole(length, *tiles, value=1)
        if padded and "attention_mask" in self._takes:
            inputs["attention_mask"] = _whole(length, value=1)
            inputs["attention_mask"][0, -1] = length == 1
        if self._name.endswith("MultipleChoice"):
            return {name: tensor[:, None].repeat(1, _CHOICES, 1) for name, tensor in inputs.items()}
        return inputs

    def _targets(self, inputs: dict[str, Any], length: int, said: list[str]) -> dict[str, Any]:
        """What makes the model compute its own loss, where its head is one of the usual."""
        name, config = self._name, self._config
        if predicts_tokens(self._model) and "labels" in self._takes:
            is_own = self.reads_text and not config.is_encoder_decoder
            return {"labels": inputs["input_ids"] if is_own else self._tokens(length)}
        if name.endswith("ForCTC"):
            said.append(f"its transcript has {_AUDIO_SECONDS * _LETTER_RATE} tokens")
            return {"labels": self._tokens(_AUDIO_SECONDS * _LETTER_RATE)}
        if name.endswith("TokenClassification") and self.reads_text:
            return {"labels": _whole(length)}
        if "start_positions" in self._takes:
            return {"start_positions": _whole(), "end_positions": _whole()}
        if name.endswith("MultipleChoice"):
            said.append(f"a sample has {_CHOICES} choices")
            return {"labels": _whole()}
        if name.endswith("SemanticSegmentation") and config.num_labels > 1:
            return {"labels": _whole(*inputs["pixel_values"].shape[-2:])}
        if name.endswith("Classification") and not name.endswith("FrameClassification"):
            several = config.num_labels == 1 or config.problem_type not in (None, _ONE_LABEL)
            return {"labels": _floats(config.num_labels) if several else _whole()}
        if name.endswith("ForPreTraining") and self.reads_text and "labels" in self._takes:
            order = {"next_sentence_label": _whole(), "sentence_order_label": _whole()}
            return {"labels": inputs["input_ids"], **order}
        if config.is_encoder_decoder and "decoder_input_ids" in self._takes:
            return {"decoder_input_ids": self._tokens(length)}
        return {"return_loss": True}


_ONE_LABEL = "single_label_classification"

"""Makes up a sample for a transformers model, from its config and its forward's arguments."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hwcfg._model.tracing.errors import UnsupportedSetting, Untraceable
from hwcfg._model.tracing.parameters import predicts_tokens
from hwcfg._model.tracing.tensor import constant_tensor, map_tensors, unknown_tensor

MIN_TEXT_TOKENS = 2  # in a sample that also has an image or a sound
_DEFAULT_IMAGE_SIDE = 224
_VARIABLE_IMAGE_START_SIDE = 448  # for a vision tower that takes any size
# The next five come from the image processors in transformers 5.27, as no config has them. DETR's
# scales an image's longer side to 1333 at most, so a batch of portrait and landscape images is
# padded to a square of that side.
_DETECTION_SIDE = 1333
_REAL_TIME_DETECTION_SIDE = 640
_SEGMENTATION_SIDE = 512
_MAX_POOLED_TOKENS = 280  # Gemma 4's
_MAX_GRID_TOKENS = 16_384  # the largest among Qwen-VL's published processors
# The most tiles that a processor cuts an image into, counting the thumbnail of the whole image.
_MAX_TILES = {
    "llama4": 17,
    **dict.fromkeys(("aya_vision", "cohere2_vision", "internvl", "qianfan_ocr"), 13),
}
_LARGEST_IMAGE = "a sample has one image of the largest size that seq_len and its processor allow"
_AUDIO_SECONDS = 10
_AUDIO_SAMPLES_PER_SECOND = 16_000
_AUDIO_FRAMES_PER_SECOND = 100
_TRANSCRIPT_TOKENS = 15 * _AUDIO_SECONDS  # 15 letters a second
_MULTIPLE_CHOICES = 4


class Sample(NamedTuple):
    """Keyword arguments for a model's forward, as a batch of one. Floats are on the meta device."""

    inputs: dict[str, Any]
    assumptions: tuple[str, ...] = ()


def make_batch(sample: Sample, size: int, dtype: torch.dtype, track: Callable[[Any], Any]) -> Any:
    """Repeats the sample as TraceTensors. Call this during a trace, with its Recorder.track."""
    batched: dict[int, Any] = {}  # The labels are often the same tensor as the token ids.

    def repeat(tensor: torch.Tensor) -> Any:
        if id(tensor) not in batched:
            shape = (size * tensor.shape[0], *tensor.shape[1:])
            if tensor.is_floating_point():
                batched[id(tensor)] = track(unknown_tensor(shape, dtype))
            else:
                single = constant_tensor(tensor, from_example=True)
                batched[id(tensor)] = single.repeat(size, *[1] * (len(shape) - 1))
        return batched[id(tensor)]

    return map_tensors(repeat, sample.inputs)


def _floats(*shape: int) -> torch.Tensor:
    return torch.empty(1, *shape, device="meta")


def _integers(*shape: int, value: int = 0) -> torch.Tensor:
    return torch.full((1, *shape), value, dtype=torch.long, device="cpu")


def _lookup(config: Any, *names: str, default: Any = None) -> Any:
    """Returns the first of these attributes that the config has, and that is not None."""
    return next((v for name in names if (v := getattr(config, name, None)) is not None), default)


def _height_and_width(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


class SampleMaker:
    """Makes samples for one transformers model.

    A sample has up to three parts: media (an image or a sound), text and labels. In a model that
    takes both, placeholder tokens in the text mark where the media's features go.
    """

    def __init__(self, hf_model: Any) -> None:
        self._model, self._config = hf_model, hf_model.config
        self._class_name = type(hf_model).__name__
        self._arguments = inspect.signature(hf_model.forward).parameters.keys()
        main_input = hf_model.main_input_name
        self._main_input = main_input if isinstance(main_input, str) else main_input[0]
        self.reads_text = "input_ids" in self._arguments and (
            self._main_input == "input_ids" or "text_config" in self._config.sub_configs
        )
        self.needs_seq_len = self.reads_text or predicts_tokens(hf_model)
        self.image_token = _lookup(self._config, "image_token_id", "image_token_index")
        self.audio_token = _lookup(self._config, "audio_token_id", "audio_token_index")

    def media_candidates(self, area_factor: float = 1) -> list[Sample]:
        """Returns a sample's image or sound, once in each format that this model might expect.

        If the model takes images of any size or of several tiles, the image has up to `area_factor`
        times its starting area.
        """
        config = self._config
        unset = {name for name in config.sub_configs if getattr(config, name, None) is None}
        if "pixel_values" in self._arguments and "vision_config" not in unset:
            return self._images(area_factor)
        if self._arguments & {"input_features", "input_values"} and "audio_config" not in unset:
            return [self._sound()]
        if not self.reads_text:
            raise Untraceable(f"its input is {self._main_input!r}, so it needs example")
        return []

    def _fixed_image_size(self, tower: Any) -> Any:
        if not self.reads_text and "pixel_mask" in self._arguments:  # an object detector
            is_real_time = hasattr(tower, "anchor_image_size")
            side = _REAL_TIME_DETECTION_SIDE if is_real_time else _DETECTION_SIDE
            return _lookup(tower, "image_size", default=side)
        # Segformer's published configs give the smaller size that its encoder was pretrained on.
        if self._class_name.endswith("SemanticSegmentation") and not hasattr(tower, "patch_size"):
            configured = _height_and_width(_lookup(tower, "image_size", default=0))
            return max(*configured, _SEGMENTATION_SIDE)
        return _lookup(tower, "image_size", default=_DEFAULT_IMAGE_SIDE)

    def _variable_image_size(
        self, tower: Any, patch: int, area_factor: float
    ) -> tuple[int, int] | None:
        """Returns a height and a width if the vision tower takes any size, and otherwise None."""
        if not self.reads_text:
            return None
        token_side = patch * _lookup(tower, "spatial_merge_size", "pooling_kernel_size", default=2)
        if "image_grid_thw" in self._arguments:
            max_tokens = _MAX_GRID_TOKENS
        elif "image_position_ids" in self._arguments:
            max_tokens = _MAX_POOLED_TOKENS
        elif "image_sizes" in self._arguments and tower.model_type == "pixtral":
            max_tokens = (tower.image_size // token_side) ** 2
        else:
            return None
        start_tokens = math.ceil(_VARIABLE_IMAGE_START_SIDE / token_side) ** 2
        tokens = max(min(int(start_tokens * area_factor), max_tokens), 1)
        # Among the grids that are roughly square, take the one that uses the most of the tokens.
        square = math.isqrt(tokens)
        rows = max(range(square, square // 2, -1), key=lambda rows: tokens // rows * rows)
        return rows * token_side, tokens // rows * token_side

    def _images(self, area_factor: float) -> list[Sample]:
        config, arguments = self._config, self._arguments
        tower = _lookup(config, "vision_config", "encoder", default=config)
        channels = _lookup(tower, "num_channels", "in_channels", "in_chans", default=3)
        patch = _height_and_width(_lookup(tower, "patch_size", default=16))[0]
        if variable_size := self._variable_image_size(tower, patch, area_factor):
            height, width = variable_size
            assumption = _LARGEST_IMAGE
        else:
            height, width = _height_and_width(self._fixed_image_size(tower))
            assumption = f"a sample has one image of {height} by {width} pixels"
        rows, columns, image = height // patch, width // patch, (channels, height, width)

        formats: list[dict[str, Any]]
        if "image_grid_thw" in arguments:  # as in Qwen-VL
            size = channels * _lookup(tower, "temporal_patch_size", default=1) * patch**2
            grid = torch.tensor([[1, rows, columns]], device="cpu")
            formats = [{"pixel_values": _floats(rows * columns, size)[0], "image_grid_thw": grid}]
        elif "image_position_ids" in arguments:  # as in Gemma 4
            axes = (torch.arange(length, device="cpu") for length in (rows, columns))
            positions = torch.cartesian_prod(*axes)
            patches = _floats(rows * columns, channels * patch**2)
            formats = [{"pixel_values": patches, "image_position_ids": positions[None]}]
        elif "image_patches" in arguments:
            formats = [{"pixel_values": _floats(rows * columns, channels * patch**2)}]
        elif "aspect_ratio_ids" in arguments:  # as in Mllama
            tiles = tower.max_num_tiles
            ratios = {
                "aspect_ratio_ids": _integers(1, value=1),
                "aspect_ratio_mask": _integers(1, tiles, value=1),
            }
            formats = [{"pixel_values": _floats(1, tiles, *image), **ratios}]
        elif not self.reads_text and (frames := _lookup(tower, "num_frames")):  # a video
            assumption = f"a sample has {frames} frames of {height} by {width} pixels"
            formats = [{"pixel_values": _floats(frames, *image)}]
        elif pinpoints := _lookup(config, "image_grid_pinpoints"):  # as in LLaVA-NeXT
            # The image is cut into tiles, which follow a thumbnail of the whole.
            sizes = {1 + math.prod(size) // (height * width): size for size in pinpoints}
            tiles = max(count for count in sizes if count <= area_factor * min(sizes))
            assumption = _LARGEST_IMAGE
            image_sizes = torch.tensor([sizes[tiles]], device="cpu")
            formats = [{"pixel_values": _floats(tiles, *image), "image_sizes": image_sizes}]
        elif max_tiles := _MAX_TILES.get(config.model_type):
            assumption = _LARGEST_IMAGE
            formats = [{"pixel_values": _floats(min(int(area_factor), max_tiles), *image)[0]}]
        else:
            formats = [{"pixel_values": _floats(*image)}, {"pixel_values": _floats(1, *image)}]
            if "image_sizes" in arguments:
                image_sizes = torch.tensor([[height, width]], device="cpu")
                position = 0 if tower.model_type == "pixtral" else 1
                formats.insert(position, formats[0] | {"image_sizes": image_sizes})
        return [Sample(inputs, (assumption,)) for inputs in formats]

    def _sound(self) -> Sample:
        config = _lookup(
            self._config, "audio_config", "encoder_config", "encoder", default=self._config
        )
        seconds, bins = _AUDIO_SECONDS, _lookup(config, "num_mel_bins")
        frames = seconds * _AUDIO_FRAMES_PER_SECOND
        if "input_features" not in self._arguments:
            if bins and (frames := _lookup(config, "max_length")):  # a spectrogram transformer
                seconds = frames / _AUDIO_FRAMES_PER_SECOND
                inputs = {"input_values": _floats(frames, bins)}
            else:
                inputs = {"input_values": _floats(seconds * _AUDIO_SAMPLES_PER_SECOND)}
        elif bins and (positions := _lookup(config, "max_source_positions")):
            frames = 2 * positions  # Whisper's encoder takes this length and no other.
            seconds = frames / _AUDIO_FRAMES_PER_SECOND
            inputs = {"input_features": _floats(bins, frames)}
            masks = self._arguments & {"feature_attention_mask", "input_features_mask"}
            inputs |= {name: _integers(frames, value=1) for name in sorted(masks)}
        elif row_width := _lookup(config, "feature_projection_input_dim"):  # two frames in a row
            inputs = {"input_features": _floats(frames // 2, row_width)}
        else:
            bins = bins or _lookup(config, "input_feat_per_channel", "input_dim", default=80)
            inputs = {"input_features": _floats(frames, bins)}
        return Sample(inputs, (f"a sample has {seconds:g} s of sound",))

    def sample(self, media: Sample, placeholders: int, seq_len: int, *, padded: bool) -> Sample:
        """Adds text and labels to `media`, whose features take `placeholders` of the tokens."""
        inputs, assumptions = dict(media.inputs), list(media.assumptions)
        if self.reads_text:
            inputs |= self._text(media, placeholders, seq_len, padded)
            if placeholders and assumptions[-1] != _LARGEST_IMAGE:
                assumptions[-1] += f", which takes {placeholders} of its seq_len tokens"
        if self._config.is_encoder_decoder and self.needs_seq_len:
            subject = "the encoder and the decoder each get" if self.reads_text else "its text has"
            assumptions.append(f"{subject} seq_len tokens")
        if not self.needs_seq_len:
            assumptions.append("seq_len does not apply")
        for name, value in self._labels(inputs, seq_len, assumptions).items():
            if name in self._arguments or name == "labels":
                inputs[name] = value
        return Sample(inputs, tuple(assumptions))

    def _ordinary_tokens(self, length: int) -> torch.Tensor:
        """Returns a sequence that repeats one token which is not special."""
        configs = self._config, self._config.get_text_config()
        special = [v for config in configs for k, v in vars(config).items() if "token_i" in k]
        return _integers(length, value=next(n for n in range(3, 99) if n not in special))

    def _text(self, media: Sample, placeholders: int, length: int, padded: bool) -> dict[str, Any]:
        is_image = "pixel_values" in media.inputs
        if placeholders and placeholders + MIN_TEXT_TOKENS > length:
            raise UnsupportedSetting(
                f"seq_len={length} is too short: a sample's {'image' if is_image else 'sound'} "
                f"alone takes {placeholders} tokens"
            )
        ids = self._ordinary_tokens(length)
        inputs = {"input_ids": ids}
        eos_token = _lookup(self._config.get_text_config(), "eos_token_id")
        if isinstance(eos_token, int) and length > 1:  # Some classifiers pool at this token.
            ids[0, -2] = eos_token
        if placeholders:
            ids[0, :placeholders] = self.image_token if is_image else self.audio_token
            token_types = _integers(length)
            token_types[0, :placeholders] = 1
            for name in ("token_type_ids", "mm_token_type_ids"):
                if name in self._arguments:
                    inputs[name] = token_types
        if "aspect_ratio_mask" in media.inputs:
            tiles = media.inputs["aspect_ratio_mask"].shape[1:]
            inputs["cross_attention_mask"] = _integers(length, *tiles, value=1)
        if padded and "attention_mask" in self._arguments:
            inputs["attention_mask"] = _integers(length, value=1)
            if length > 1:
                inputs["attention_mask"][0, -1] = 0
        if self._class_name.endswith("MultipleChoice"):
            return {name: t[:, None].repeat(1, _MULTIPLE_CHOICES, 1) for name, t in inputs.items()}
        return inputs

    def _labels(
        self, inputs: dict[str, Any], length: int, assumptions: list[str]
    ) -> dict[str, Any]:
        """Returns the arguments that make a usual head compute its loss. Adds to `assumptions`."""
        name, config = self._class_name, self._config
        if predicts_tokens(self._model) and "labels" in self._arguments:
            if self.reads_text and not config.is_encoder_decoder:
                return {"labels": inputs["input_ids"]}
            return {"labels": self._ordinary_tokens(length)}
        if name.endswith("ForCTC"):
            assumptions.append(f"its transcript has {_TRANSCRIPT_TOKENS} tokens")
            return {"labels": self._ordinary_tokens(_TRANSCRIPT_TOKENS)}
        if name.endswith("TokenClassification") and self.reads_text:
            return {"labels": _integers(length)}
        if "start_positions" in self._arguments:
            return {"start_positions": _integers(), "end_positions": _integers()}
        if name.endswith("MultipleChoice"):
            assumptions.append(f"a sample has {_MULTIPLE_CHOICES} choices")
            return {"labels": _integers()}
        if name.endswith("SemanticSegmentation") and config.num_labels > 1:
            return {"labels": _integers(*inputs["pixel_values"].shape[-2:])}
        if name.endswith("Classification") and not name.endswith("FrameClassification"):
            is_single_label = config.problem_type in (None, "single_label_classification")
            if config.num_labels != 1 and is_single_label:
                return {"labels": _integers()}
            return {"labels": _floats(config.num_labels)}  # regression, or several labels
        if name.endswith("ForPreTraining") and self.reads_text and "labels" in self._arguments:
            order = {"next_sentence_label": _integers(), "sentence_order_label": _integers()}
            return {"labels": inputs["input_ids"], **order}
        if config.is_encoder_decoder and "decoder_input_ids" in self._arguments:
            return {"decoder_input_ids": self._ordinary_tokens(length)}
        return {"return_loss": True}

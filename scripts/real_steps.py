"""Compares traced estimates with real training steps of small models on the CPU.

Each step uses transformers' model, peft's adapters and torch's AdamW. Its peak is the CPU
allocator's as torch's profiler reports it, which includes the kernels' own temporaries. The script
fails if an estimate is more than 5% off.
"""

import functools
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers

import _forked
import hwcfg
from hwcfg._cost.estimate import estimate_step
from hwcfg._cost.step import TrainingStep
from hwcfg._cost.workload import read_workload
from hwcfg._model.tracing.tracer import Tracer
from trace_memory import allocator_peak, traced_model, train

TOLERANCE = 0.05
SEQ_LEN, MICRO_BATCH = 128, 4
SETTINGS: dict[str, dict[str, Any]] = {
    "32-true": {"precision": "32-true"},
    "bf16-mixed": {"precision": "bf16-mixed"},
    "Checkpointed": {"precision": "32-true", "checkpointing": True},
    "LoRA, bf16-true": {"precision": "bf16-true", "lora_rank": 8},
}

# Small enough to run, and shaped so that the activations are larger than the weights.
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
_TEXT = _ENCODER | {"vocab_size": 512, "max_position_embeddings": 256}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TEXT | _TOKENS | {"num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_WINDOWS = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"] * 3}
_WINDOWED = _DECODER | _WINDOWS | {"num_hidden_layers": 6}
_VISION = _ENCODER | {"image_size": 64, "patch_size": 8}
_ENCODER_DECODER = {
    "d_model": 64,
    "vocab_size": 512,
    "decoder_start_token_id": 1,
    **_TOKENS,
    **{f"{side}_layers": 3 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 256 for side in ("encoder", "decoder")},
}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 4, "num_heads": 4, "vocab_size": 512}
_WAV2VEC2 = _ENCODER | {
    "conv_dim": [16, 16, 16],
    "conv_kernel": [40, 16, 16],
    "conv_stride": [20, 8, 4],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
    "layerdrop": 0.0,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_DEEPSTACK_TOWER = {
    "depth": 6,
    "hidden_size": 32,
    "intermediate_size": 128,
    "out_hidden_size": 64,
    "num_heads": 2,
    "patch_size": 28,
    "deepstack_visual_indexes": [1, 3],
}
_QWEN_VL: dict[str, Any] = {
    "image_token_id": 500,
    "text_config": _DECODER
    | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "vision_config": {
        "depth": 3,
        "embed_dim": 32,
        "hidden_size": 64,
        "num_heads": 2,
        "patch_size": 28,
    },
}

ARCHITECTURES: dict[str, dict[str, dict[str, Any]]] = {
    "Decoder": {
        "LlamaForCausalLM": _DECODER,
        "Gemma2ForCausalLM": _WINDOWED,
        "Gemma3ForCausalLM": _WINDOWED,
        "PhiForCausalLM": _DECODER,
        "CohereForCausalLM": _DECODER,
        "Starcoder2ForCausalLM": _DECODER,
        "FalconForCausalLM": _TEXT | _TOKENS,
        "OPTForCausalLM": _TEXT | {"ffn_dim": 256, "word_embed_proj_dim": 64},
        "BloomForCausalLM": {"hidden_size": 64, "n_layer": 4, "n_head": 4, "vocab_size": 512},
    },
    "Mixture of experts": {
        "MixtralForCausalLM": _EXPERTS | {"num_local_experts": 4},
        "Qwen2MoeForCausalLM": _EXPERTS
        | {"num_experts": 8, "shared_expert_intermediate_size": 128},
        "DeepseekV3ForCausalLM": _EXPERTS | _LATENT_ATTENTION,
        "GptOssForCausalLM": _EXPERTS | _WINDOWED | {"num_local_experts": 4},
    },
    "Recurrent": {
        "Mamba2ForCausalLM": _TEXT
        | {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 32},
        "Lfm2ForCausalLM": _DECODER | {"full_attn_idxs": [2]},
    },
    "Encoder or classifier": {
        "BertForMaskedLM": _TEXT,
        "AlbertForMaskedLM": _TEXT | {"embedding_size": 32},
        "RobertaForSequenceClassification": _TEXT,
        "DebertaV2ForTokenClassification": _TEXT
        | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        "DistilBertForQuestionAnswering": {
            "dim": 64,
            "hidden_dim": 256,
            "n_layers": 4,
            "n_heads": 4,
            "vocab_size": 512,
        },
        "ModernBertForMaskedLM": _TEXT | _TOKENS | {"cls_token_id": 1, "sep_token_id": 2},
        "Qwen3ForSequenceClassification": _DECODER,
    },
    "Encoder-decoder": {
        "T5ForConditionalGeneration": _T5 | {"decoder_start_token_id": 0},
        "BartForConditionalGeneration": _ENCODER_DECODER,
        "MarianMTModel": _ENCODER_DECODER | {"decoder_vocab_size": 512},
    },
    "Vision": {
        "ViTForImageClassification": _VISION,
        "Dinov2ForImageClassification": _VISION,
        "SwinForImageClassification": {
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "image_size": 56,
        },
        "ConvNextForImageClassification": {
            "hidden_sizes": [16, 32],
            "depths": [2, 2],
            "num_stages": 2,
        },
        "ResNetForImageClassification": {
            "embedding_size": 8,
            "hidden_sizes": [32, 64],
            "depths": [2, 2],
        },
    },
    "Audio": {
        "WhisperForConditionalGeneration": _ENCODER_DECODER | {"max_source_positions": 200},
        "Wav2Vec2ForCTC": _WAV2VEC2,
        "HubertForSequenceClassification": _WAV2VEC2,
        "ASTForAudioClassification": _ENCODER | {"max_length": 256, "num_mel_bins": 64},
    },
    "Vision-language": {
        "CLIPModel": {"text_config": _TEXT | _TOKENS, "vision_config": _VISION},
        "LlavaForConditionalGeneration": {
            "image_token_index": 500,
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
        },
        "Gemma3ForConditionalGeneration": {
            "image_token_index": 500,
            "mm_tokens_per_image": 16,
            "text_config": _WINDOWED,
            "vision_config": _VISION,
        },
        "Qwen2VLForConditionalGeneration": _QWEN_VL,
        "Qwen3VLForConditionalGeneration": _QWEN_VL
        | {
            "text_config": _QWEN_VL["text_config"] | {"num_hidden_layers": 6},
            "vision_config": _DEEPSTACK_TOWER,
        },
    },
}
# peft refuses "all-linear" for these.
LORA_TARGETS = {
    "Mamba2ForCausalLM": ["in_proj"],
    "DebertaV2ForTokenClassification": ["query_proj", "value_proj", "dense"],
    "DistilBertForQuestionAnswering": ["q_lin", "v_lin", "lin1"],
}
KINDS = {name: kind for kind, models in ARCHITECTURES.items() for name in models}


def shrunken(name: str) -> dict[str, Any]:
    """Returns the config of a small model of this transformers class."""
    model_type = getattr(transformers, name).config_class.model_type
    return {"model_type": model_type, "architectures": [name], **ARCHITECTURES[KINDS[name]][name]}


class Trial:
    """One architecture with one setting, from which come both an estimate and a real model."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self.name, self.described = name, traced_model(shrunken(name))
        if settings.get("lora_rank"):
            settings = settings | {"lora_targets": LORA_TARGETS.get(name, "all-linear")}
        self.settings = read_workload(
            self.described, {"seq_len": SEQ_LEN, "device": "cpu", **settings}
        )
        self.dtype = torch.bfloat16 if settings["precision"] == "bf16-true" else torch.float32
        self.autocast = settings["precision"] == "bf16-mixed"
        self.sample = Tracer(shrunken(name), None).sample(SEQ_LEN, padded=True).inputs
        if KINDS[name] == "Vision-language":
            assert "pixel_values" in self.sample, "the sample has no image"
        torch.manual_seed(0)

    def estimate(self) -> hwcfg.MemoryEstimate:
        return estimate_step(TrainingStep(self.described, self.settings), MICRO_BATCH)

    def is_possible(self) -> bool:
        described, settings = self.described, self.settings
        has_linears = any(p.role == "linear" for b in described.blocks for p in b.parameters)
        if settings.checkpointing and not described.can_checkpoint:
            return False
        return has_linears or not settings.recipe.lora_rank

    def model(self) -> Any:
        config = transformers.AutoConfig.for_model(**shrunken(self.name))
        model = getattr(transformers, self.name)._from_config(config, dtype=self.dtype)
        model.config.use_cache = False  # as Trainer sets it, once the model is built
        assert model.num_parameters() == self.described.parameters
        if self.settings.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if rank := self.settings.recipe.lora_rank:
            import peft

            targets = LORA_TARGETS.get(self.name, "all-linear")
            lora = peft.LoraConfig(r=rank, target_modules=targets, task_type=self.described.task)
            model = peft.get_peft_model(model, lora)
        return model

    def batch(self) -> dict[str, Any]:
        def batched(tensor: Any) -> Any:
            if tensor.is_floating_point():
                return torch.randn(MICRO_BATCH * len(tensor), *tensor.shape[1:], dtype=self.dtype)
            return torch.cat([tensor] * MICRO_BATCH)

        batch = {k: batched(v) if torch.is_tensor(v) else v for k, v in self.sample.items()}
        if "input_ids" in batch:  # Vary the tokens, or all would be routed to one expert.
            ids = batch["input_ids"]
            ids.copy_(torch.where(ids == ids[0, -1], torch.randint_like(ids, 3, 400), ids))
        return batch


def error_of(name: str, settings: dict[str, Any]) -> float | None:
    """Returns the estimate's relative error, or None if the model cannot use these settings."""
    trial = Trial(name, settings)
    if not trial.is_possible():
        return None
    estimate = trial.estimate()

    def work() -> None:
        model = trial.model()
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        assert trained == estimate.trainable_parameters, (trained, estimate.trainable_parameters)
        train(model.train(), trial.batch(), autocast=trial.autocast)

    return estimate.peak_bytes / allocator_peak(work) - 1


def evaluation_error_of(name: str, settings: dict[str, Any]) -> float | None:
    """Like error_of(), for the memory that Trainer.evaluate() needs beyond the parameters."""
    trial = Trial(name, settings)
    if not trial.is_possible():
        return None
    passes = trial.settings.pass_settings(trial.described)
    passes = passes._replace(checkpointing=False).with_dropout("off")
    model = trial.model()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, bf16=trial.autocast, remove_unused_columns=False
        )
        trainer = transformers.Trainer(model, arguments, data_collator=lambda _: trial.batch())
        trainer.pop_callback(transformers.ProgressCallback)
        trainer.pop_callback(transformers.PrinterCallback)
        real = allocator_peak(lambda: trainer.evaluate([0]))
    real += sum(buffer.nbytes for buffer in model.buffers())
    profile = trial.described.inference_profile(passes, MICRO_BATCH)
    return float(profile.peak_bytes(MICRO_BATCH) / real - 1)


def check(measure: Callable[..., float | None], name: str) -> _forked.Outcome:
    errors = [measure(name, settings) for settings in SETTINGS.values()]
    return {"passed": all(abs(error or 0) <= TOLERANCE for error in errors), "errors": errors}


def main() -> int:
    import peft  # noqa: F401 (imported once for all forks)

    parser = _forked.parser_for(__doc__)
    parser.add_argument("--evaluation", action="store_true", help="run Trainer.evaluate() instead")
    args = parser.parse_args()
    measure = evaluation_error_of if args.evaluation else error_of
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    measure("LlamaForCausalLM", SETTINGS["32-true"])  # makes the lazy imports once for all forks
    print(f"| Architecture | Kind | {' | '.join(SETTINGS)} |\n{'|---' * (len(SETTINGS) + 2)}|")
    passed = []
    for name, outcome in _forked.outcomes(functools.partial(check, measure), KINDS, args):
        cells = ["" if error is None else f"{error:+.1%}" for error in outcome.get("errors", ())]
        print(
            f"| {name} | {KINDS[name]} | {outcome.get('error') or ' | '.join(cells)} |", flush=True
        )
        passed.append(outcome["passed"])
    print(f"\n{sum(passed)} of {len(passed)} are within {TOLERANCE:.0%} with every setting.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())

"""Goes from a model's name to generated text: it plans, loads and generates.

    python examples/generate.py
    python examples/generate.py openai-community/gpt2 --prompt "The sky is" --new-tokens 20

Needs transformers and accelerate. It uses this machine's GPUs if it has any.
"""

import argparse
import sys

from transformers import AutoTokenizer

import hwcfg
from hwcfg.device import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with a model that hwcfg places.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--new-tokens", type=int, default=32)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    prompt_len = inputs["input_ids"].shape[1]

    # Only the config has been fetched so far, so a model that does not fit is never downloaded.
    context = prompt_len + args.new_tokens
    plan = hwcfg.plan_inference(args.model, context=context, prompt_len=prompt_len)
    if not plan.fits:
        sys.exit(str(plan))

    model = load_model(args.model, plan)
    output = model.generate(**inputs.to(model.device), max_new_tokens=args.new_tokens)
    print(tokenizer.decode(output[0, prompt_len:], skip_special_tokens=True))


if __name__ == "__main__":
    main()

"""Fine-tunes a Hugging Face language model on a text file, with peft's LoRA and torch.compile.

    python examples/finetune_lora.py notes.txt

Each line of the file is one example, and a batch is as long as its longest. It needs torch,
transformers and peft. The only line that is about weftgrad is the one with `torch.compile`.
"""

import argparse
import sys
from pathlib import Path

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, LONGEST, RANK = 4, 128, 8


def read_examples(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
    return [line for line in text.splitlines() if line.strip()] or sys.exit(f"{path} has no text")


def train(examples: list[str], name: str, steps: int, backend: str | None = "weftgrad"):
    """Gives the model, and each step's loss."""
    from peft import LoraConfig, get_peft_model  # These take seconds, so a bad file comes first.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=RANK, task_type="CAUSAL_LM")).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)
    forward = torch.compile(model, backend=backend) if backend else model

    losses = []
    for step in range(steps):
        texts = [examples[i] + tokenizer.eos_token for i in torch.randint(len(examples), [BATCH])]
        options = {"padding": True, "truncation": True, "max_length": LONGEST}
        batch = tokenizer(texts, return_tensors="pt", **options)
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for tensor in batch.values():  # Or torch would first compile for this one length.
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        loss = forward(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step + 1}: {batch.input_ids.shape[1]} tokens, loss {losses[-1]:.3f}")
    return model, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file with one example on each line")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save", type=Path, help="a new folder for the adapter")
    args = parser.parse_args()
    if args.save and args.save.exists():
        sys.exit(f"{args.save} exists: name a new folder")
    trained, _ = train(read_examples(args.text), args.model, args.steps)
    if args.save:
        trained.save_pretrained(args.save)

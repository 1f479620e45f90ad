"""Trains a small GPT to continue a text, a character at a time, and prints a sample.

    python examples/train_gpt.py book.txt [--checkpoint run.safetensors]

With a checkpoint, a run that is stopped and started again ends as if it had never stopped.
"""

import argparse
import sys
from pathlib import Path

from weftgrad import Context, Tensor, TinyJit, nn
from weftgrad.errors import WeftgradError
from weftgrad.helpers import tqdm

CONTEXT, WIDTH, HEADS, LAYERS = 64, 128, 4, 3
BATCH, SAVE_EVERY = 32, 100
SHORTEST = 10 * (CONTEXT + 1)  # The last tenth is held out, and must have room for one window.


class Block:
    def __init__(self) -> None:
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def __call__(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = qkv.rearrange("b t (n h d) -> n b h t d", n=3, h=HEADS)
        mixed = q.scaled_dot_product_attention(k, v, is_causal=True)
        x = x + self.out(mixed.rearrange("b h t d -> b t (h d)")).dropout(0.1)
        return x + self.down(self.up(self.mlp_norm(x)).gelu()).dropout(0.1)


class GPT:
    def __init__(self, vocabulary: int) -> None:
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = [Block() for _ in range(LAYERS)]
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary)

    def __call__(self, tokens: Tensor) -> Tensor:
        """For each of a batch's CONTEXT positions, the logits of the token that follows."""
        x = self.tokens(tokens) + self.positions.weight
        return self.head(self.norm(x.sequential(self.blocks)))

    def loss(self, tokens: Tensor, count: int) -> Tensor:
        """On `count` windows from random places."""
        starts = Tensor.randint(count, 1, high=len(tokens) - CONTEXT)
        windows = tokens[starts + Tensor.arange(CONTEXT + 1)]
        return self(windows[:, :-1]).sparse_categorical_crossentropy(windows[:, 1:])

    def sample(self, window: Tensor, count: int) -> list[int]:
        """The tokens that follow a window of CONTEXT tokens."""

        @TinyJit
        def advance(window: Tensor) -> tuple[Tensor, Tensor]:
            token = (self(window[None])[0, -1] / 0.8).softmax().multinomial()
            return token, window[1:].cat(token)

        tokens = []
        for _ in range(count):
            token, window = advance(window)
            tokens.append(token.item())
        return tokens


def read_text(path: Path) -> str:
    """Of a UTF-8 file. Every line ending becomes \\n."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"cannot read {path}: save it as UTF-8 ({error})")
    if "\0" in text:
        sys.exit(f"cannot read {path}: save it as UTF-8 (it holds zero bytes)")
    if len(text) < SHORTEST:
        sys.exit(f"{path} is too short: it has {len(text)} characters, and {SHORTEST} are needed")
    return text


def main(path: Path, steps: int, checkpoint: Path | None = None) -> None:
    Tensor.manual_seed(0)
    text = read_text(path)
    alphabet = sorted(set(text))
    numbers = {character: i for i, character in enumerate(alphabet)}
    tokens, split = Tensor([numbers[character] for character in text]), len(text) * 9 // 10
    training, held_out = tokens[:split], tokens[split:]

    model = GPT(len(alphabet))
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model))
    schedule = nn.schedules.OneCycleLR(optimizer, max_lr=0.003, total_steps=steps, pct_start=0.1)
    done = 0
    if checkpoint and checkpoint.exists():
        progress = nn.load_training(checkpoint, model, optimizer, schedule)
        if progress["alphabet"] != alphabet:
            sys.exit(f"{checkpoint} was trained on a text with other characters than {path}")
        done = progress["steps"]

    @TinyJit
    @Context(TRAINING=1)
    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model.loss(training, BATCH).backward()
        optimizer.step()
        schedule.step()
        return loss

    for i in (bar := tqdm(range(done + 1, steps + 1), desc="training")):
        bar.set_postfix_str(f"loss {step().item():.3f}", refresh=False)
        if checkpoint and (i % SAVE_EVERY == 0 or i == steps):
            progress = {"steps": i, "alphabet": alphabet}
            nn.save_training(checkpoint, model, optimizer, schedule, progress=progress)

    print(f"held-out loss: {model.loss(held_out, 256).item():.3f}")
    print("".join(alphabet[token] for token in model.sample(held_out[:CONTEXT], 400)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="a text in UTF-8")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    try:
        main(**vars(parser.parse_args()))
    except (WeftgradError, OSError, ValueError) as error:
        sys.exit(str(error))

"""Sequences that share steps and pages: no reply may depend on any other."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
import to_gguf
from tiny_models import WORDS

from weftgrad import Context, llm
from weftgrad.llm.checkpoint import Decoding
from weftgrad.llm.options import Options
from weftgrad.llm.pages import BlockTable, PagePool
from weftgrad.llm.runner import Runner
from weftgrad.llm.sampling import Sampler

LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
MODELS = {
    "llama": {"hidden_size": 128, "intermediate_size": 160},
    "Q8_0": {},
    "bfloat16": {},
    "gpt2": {"family": "gpt2"},
    "windows": {"family": "gemma2", "head_dim": 8, "sliding_window": 20},
    "experts": {"family": "mixtral", "num_local_experts": 4},
    "longrope": {"family": "phi3", "rope_parameters": LONG, "original_max_position_embeddings": 60},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_models.save(folder := tmp_path_factory.mktemp("model"), eos_token_id=None)
    return folder


@pytest.fixture
def steps(monkeypatch):
    """For each step, how many tokens each of its sequences ran."""
    seen, run = [], Runner.__call__

    def noting(self, chunks):
        seen.append([chunk.stop - chunk.start for chunk in chunks])
        return run(self, chunks)

    monkeypatch.setattr(Runner, "__call__", noting)
    return seen


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(2, WORDS), k=length)


def workload(count, longest, rng):
    """Prompts of all lengths, half of which start alike, greedy and seeded."""
    for n in range(count):
        prompt = prompt_of(rng.randint(1, longest), seed=n % 2 * n)
        seeded = {"seed": n, "top_p": 0.9, "frequency_penalty": 0.5} if n % 3 else {}
        yield prompt, Options(max_tokens=rng.randint(1, 25), logprobs=2, **seeded)


def assert_alike_alone_and_together(model, count, longest):
    rng, scheduler = random.Random(1), model._engine.scheduler
    jobs, alone = list(workload(count, longest, rng)), []
    for job in jobs:
        scheduler.forget()
        alone.append(list(scheduler.run(model._generation(*job))))
    scheduler.forget()
    together = {model._generation(*job): [] for job in jobs}
    waiting = list(together)
    while not all(generation.is_done for generation in together):
        for _ in range(min(rng.randrange(4), len(waiting))):
            scheduler.add(waiting.pop())
        scheduler.step()
        for generation, pieces in together.items():
            while generation.events and (generation.is_done or rng.random() < 0.7):  # Readers lag.
                pieces.append(generation.events.popleft())
    assert list(together.values()) == alone  # With every log-probability, to the last bit.
    assert scheduler.pool.available == scheduler.pool.count


@pytest.mark.slow(keep=1, sample=6)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("cache", [320, 4000])
def test_a_reply_is_the_same_alone_and_under_load(name, cache, tmp_path, steps):
    tiny_models.save(source := tmp_path, **MODELS[name])
    if name == "Q8_0":
        to_gguf.convert(tmp_path, source := tmp_path / "model.gguf", name)
    model = llm.load(source, name if name == "bfloat16" else "float32", cache=cache)
    assert_alike_alone_and_together(model, 24, 300)
    assert max(map(len, steps)) > (1 if cache == 320 else 8)


@pytest.mark.slow
def test_the_same_on_a_gpu(folder):
    with Context(DEV="EMU"):
        model = llm.load(folder, context=32)
    assert_alike_alone_and_together(model, 3, 28)


def test_threads_share_a_model(folder):
    model = llm.load(folder)

    def text(n):
        return model.generate(prompt_of(10 * n + 1, n), max_tokens=20, seed=n)

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(text, range(12))) == list(map(text, range(12)))


def test_conversations_that_take_turns_keep_their_caches(folder, steps):
    model, prompts = llm.load(folder), [prompt_of(100, seed) for seed in (1, 2)]
    replies = [list(model.tokens(prompt, max_tokens=20)) for prompt in prompts]
    steps.clear()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert model.complete([*prompt, *reply, 5, 6], max_tokens=1).cached_tokens == 112
    assert steps == [[10], [10]]


def test_prefill_goes_in_chunks_between_the_tokens_of_others(folder, steps):
    model = llm.load(folder)
    scheduler, options = model._engine.scheduler, Options(max_tokens=30)
    decoding, long, short = (model._generation(prompt_of(n, n), options) for n in (1, 300, 9))
    for generation in decoding, long, short:
        scheduler.add(generation)
    while not long.events:
        scheduler.step()
        decoding.events.clear()
    assert steps[:2] == [[1, 55, 9], [1, 1, 64]] and all(step[0] == 1 for step in steps)


def test_a_generation_that_is_dropped_frees_its_pages(folder):
    model = llm.load(folder)
    scheduler = model._engine.scheduler
    next(tokens := model.tokens(prompt_of(100)))
    assert scheduler.pool.available == scheduler.pool.count - 7
    del tokens
    assert not scheduler.step() and scheduler.pool.available == scheduler.pool.count


def test_an_error_reaches_only_its_own_sequence(folder):
    model = llm.load(folder)
    want = list(model.tokens("the", max_tokens=9))
    model._engine.checkpoint.decoding = Decoding(no_repeat_ngram=1)
    doomed = model._generation(list(range(WORDS)), Options())
    model._engine.checkpoint.decoding = Decoding()
    model._engine.scheduler.add(doomed)
    assert list(model.tokens("the", max_tokens=9)) == want
    assert "no token to pick" in str(*doomed.events)


@pytest.mark.parametrize(("owner", "name"), [(Sampler, "pick"), (Runner, "start")])
def test_ctrl_c_spoils_no_other_generation(owner, name, folder, monkeypatch):
    model, original = llm.load(folder), getattr(owner, name)
    want = list(model.tokens("the", max_tokens=9))
    first = next(other := model.tokens("the", max_tokens=9))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, lambda *x: signal.raise_signal(signal.SIGINT) or original(*x))
        model.generate("cat")
    model._engine.runner._caches.clear()  # As when it comes within a run.
    assert [first, *other] == want


def test_the_pool_evicts_the_oldest_prefix_from_its_end():
    pool, texts = PagePool(5), [prompt_of(33, seed) for seed in range(2)]
    for text in texts:
        pool.reserve(table := BlockTable(), len(text))
        pool.publish(table, text, len(text))
        pool.release(table)
    pool.reserve(held := BlockTable(), 32)
    assert not pool.reserve(BlockTable(), 49)
    assert [pool.reuse(BlockTable(), text) for text in texts] == [16, 32]
    assert pool.reuse(BlockTable(b"other"), texts[1]) == pool.available == 0
    pool.release(held)
    assert pool.available == 2

"""Reads what sentence-transformers adds to an encoder's folder: how its outputs are pooled."""

from __future__ import annotations

from dataclasses import replace

from weftgrad.llm.checkpoint import Pooling
from weftgrad.llm.fields import Fields, Keys
from weftgrad.llm.hub import Files
from weftgrad.support.reading import fault

# Each mode, with the older files' switch for it. Several are joined in this order.
MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_POOLING = Keys(
    followed=" ".join(["pooling_mode", *MODES.values()]),
    harmless={
        "the weights' shapes say it": "word_embedding_dimension embedding_dimension",
        "no prompt is put before a text": "include_prompt",
    },
)
_TRANSFORMER = Keys(
    followed="max_seq_length do_lower_case",
    fixed={
        "transformer_task": ("feature-extraction",),
        "module_output_name": ("token_embeddings",),
    },
    harmless={"only text is given": "modality_config"},
)
_MODEL = Keys(
    fixed={"default_prompt_name": (), "model_type": ("SentenceTransformer",)},
    harmless={"it changes no vector": "__version__ prompts similarity_fn_name"},
)


def read_pooling(files: Files) -> Pooling:
    """A folder without these files gets the mean, as in sentence-transformers."""
    if (path := files.find("modules.json")) is None:
        return Pooling()
    listed = files.json(path)
    if not isinstance(listed, list) or not all(isinstance(x, dict) for x in listed):
        raise fault(path, "it is not a list of modules")
    modules = [Fields(x, path) for x in listed]
    kinds = [module.get("type", str).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        known = "Transformer, Pooling and perhaps Normalize"
        raise fault(path, f"its modules are {', '.join(kinds):.200}; weftgrad runs {known}")
    modules[0].require("path", "")
    files.fields("config_sentence_transformers.json").check(_MODEL)
    (about := files.fields("sentence_bert_config.json")).check(_TRANSFORMER)
    file = files.inside(f"{modules[1].get('path', str)}/config.json", modules[1])
    return replace(
        Pooling(_modes(files.fields(file, is_needed=True)), "Normalize" in kinds),
        is_lowercased=about.get("do_lower_case", bool, False),
        longest=about.get("max_seq_length", int, 0),
    )


def _modes(settings: Fields) -> tuple[str, ...]:
    settings.check(_POOLING)
    if (given := settings.raw("pooling_mode")) is None:
        given = [mode for mode, key in MODES.items() if settings.get(key, bool, mode == "mean")]
    modes = tuple(given) if isinstance(given, list) else (given,)
    if not modes or not all(isinstance(mode, str) and mode in MODES for mode in modes):
        raise settings.unsupported("pooling_mode")
    return modes

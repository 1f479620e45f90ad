import pytest
import tiny_models


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """Its context is long, so that a reply can outlast what a test does meanwhile."""
    tiny_models.save(folder := tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)
    tiny_models.edit_json(folder / "tokenizer_config.json", chat_template=tiny_models.TOOL_TEMPLATE)
    return folder

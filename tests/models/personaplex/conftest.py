import io
import shutil

import numpy as np
import pytest
import sentencepiece
import torch

from gateway.models.personaplex import FILES
from tests.models.personaplex.runs import pack_voices
from tests.servers import ROOT

GOLDEN = ROOT / "tests/models/golden/personaplex"


@pytest.fixture(scope="session")
def cases():
    return dict(np.load(GOLDEN / "cases.npz"))


@pytest.fixture(scope="session")
def train_tokenizer():
    def train(size, **options):
        """With the published one's special ids."""
        file, text = io.BytesIO(), ["<system> You enjoy having a good conversation about the quick brown fox."] * 9
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text),
            model_writer=file,
            model_type="bpe",
            vocab_size=size,
            pad_id=3,
            minloglevel=2,
            **options,
        )
        return file.getvalue()

    return train


@pytest.fixture
def published(cases, train_tokenizer, tmp_path):
    """The recorded tiny weights and voice, under the published file names."""
    language, mimi, tokenizer, voices = (tmp_path / name for name in FILES)
    shutil.copyfile(GOLDEN / "lm.safetensors", language)
    shutil.copyfile(GOLDEN / "mimi.safetensors", mimi)
    tokenizer.write_bytes(train_tokenizer(48))
    pack_voices(voices, {"NATF2": {key: torch.from_numpy(cases[f"voice_{key}"]) for key in ("embeddings", "cache")}})
    return tmp_path

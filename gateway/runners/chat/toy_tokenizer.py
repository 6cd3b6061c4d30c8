"""The tokenizer of a model with random weights, built with no download."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gateway.runners.chat.vocabulary import Vocabulary

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_WORDS_PER_SENTENCE = 11


def toy_tokenizer() -> PreTrainedTokenizerFast:
    """A ChatML tokenizer with one token per byte, 259 in all."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=_TEMPLATE,
    )


class ToyVocabulary(Vocabulary):
    """The vocabulary of a model with random weights, whose free text comes out as invented words."""

    def prose(self, token_id: int) -> bytes:
        """A different pronounceable word for every id. Some end a sentence, so that speech can start early."""
        if token_id in self.eos_ids:
            return b""
        word, rest = "", token_id + len(_SYLLABLES)
        while rest:
            rest, digit = divmod(rest, len(_SYLLABLES))
            word += _SYLLABLES[digit]
        return (f" {word}." if token_id % _WORDS_PER_SENTENCE == 0 else f" {word}").encode()

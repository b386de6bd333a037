"""A byte-level vocabulary, stored with the keys, roles and special tokens of GLM-5's."""

import itertools
import string

from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

ENDS = ("<|endoftext|>", "<|user|>", "<|observation|>")
CONTROL = (*ENDS, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>")
USER_DEFINED = ("<think>", "</think>")
ROLES = {"bos": "[gMASK]", "eos": ENDS[0], "eot": ENDS[1], "eom": ENDS[2], "padding": ENDS[0]}
PADDING = 3
TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPACE, NEWLINE = "\u0120", "\u010a"  # as byte-level BPE spells them


def stored(words, merges):
    """The metadata for these ordinary tokens. The special ones and some padding follow them."""
    tokens = [*words, *CONTROL, *USER_DEFINED]
    tokens += [f"[PAD{len(tokens) + number}]" for number in range(PADDING)]
    kinds = [TokenType.NORMAL] * len(words) + [TokenType.CONTROL] * len(CONTROL)
    kinds += [TokenType.USER_DEFINED] * len(USER_DEFINED) + [TokenType.UNUSED] * PADDING
    values = {
        "model": "gpt2",
        "pre": "glm4",
        "tokens": tokens,
        "token_type": list(map(int, kinds)),
        "merges": list(merges),
        **{f"{role}_token_id": tokens.index(text) for role, text in ROLES.items()},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }


def tiny(size):
    """The metadata for `size` tokens. Under 269 it lacks most bytes, but spells lower case."""
    room = size - len(CONTROL) - len(USER_DEFINED) - PADDING
    letters = [SPACE, *string.ascii_lowercase]
    singles = list(dict.fromkeys([*letters, NEWLINE, *sorted(ByteLevel.alphabet())]))[: room - 1]
    pairs = list(itertools.islice(_merges(letters), room - len(singles)))
    return stored([*singles, *map("".join, pairs)], map(" ".join, pairs))


def end_ids(size):
    """The tokens of `tiny(size)` that end a turn: eos, eot and eom."""
    return [tiny(size)["tokenizer.ggml.tokens"].index(text) for text in ENDS]


def _merges(words):
    """Each word with each letter after it, without end."""
    while True:
        pairs = list(itertools.product(words, string.ascii_lowercase))
        yield from pairs
        words = list(map("".join, pairs))

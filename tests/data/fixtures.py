"""Tiny tokenizers, chat templates with the habits of the well-known ones, and short ways to prepare data."""

import functools
import itertools
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from plait.config.data import DataSettings
from plait.data.corpus import Corpus
from plait.data.prepare import Preparer, prepare

VOCAB_SIZE = 512
BOS, EOS = 0, 1
SPECIAL_TOKENS = ["<s>", "</s>", "<|head|>", "<|body|>", "<|eot|>", "<|call|>", "[INST]", "[/INST]", "<unk>"]

TEMPLATES = {
    # Writes BOS itself, trims each message, and ends a turn with a token that is not EOS.
    "like-llama3": (
        "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|call|>{% else %}<|eot|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
    ),
    # Has no generation prompt, and moves the system message into the last question.
    "like-mistral": (
        "{{ bos_token }}{% set asked = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST] {% if m is sameas asked[-1] and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
    # Gives the last reply a block of thought, empty if need be, and takes it out of earlier ones.
    "like-qwen3": (
        "{% for m in messages %}{{ '<|head|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% set parts = m.content.split('</think>') %}{% if loop.last %}"
        "{{ '<think>\n' + (parts[0].replace('<think>', '').strip() if parts[1:] else '') + '\n</think>\n\n' }}"
        "{% endif %}{{ parts[-1].lstrip('\n') }}{% else %}{{ m.content }}{% endif %}{{ '<|eot|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|head|>assistant\n' }}{% endif %}"
    ),
    # Has no special token to end a turn, but for EOS at the very end.
    "plain-words": (
        "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt else eos_token }}"
    ),
}


@functools.cache
def _tokenizer_json(style):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder, alphabet = decoders.Metaspace(prepend_scheme="never"), [*map(chr, range(10, 127)), "é"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["the user asks why, and the assistant says yes or no\n\nHello there"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.enable_truncation(8)  # Some published tokenizers were saved so; it must not cut the data.
    return tokenizer.to_str()


def write_model(folder, template="like-llama3", style="bytes", markers=()):
    """A model's folder with no weights. Its tokenizer adds BOS, pads with EOS, and has a token for each marker."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": VOCAB_SIZE}))
    if style:
        tokenizer = Tokenizer.from_str(_tokenizer_json(style))
        tokenizer.add_special_tokens(list(markers))
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | tokens)
        )
    if style and template:
        (folder / "chat_template.jinja").write_text(TEMPLATES.get(template, template))
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def token_rows(lengths):
    """Rows in which no id repeats, so that a token tells where it came from. Ids start at 1."""
    ids = iter(range(1, sum(lengths) + 1))
    return [{"input_ids": [next(ids) for _ in range(length)]} for length in lengths]


def prepared(model, *paths, notices=None, vocab_size=1 << 20, **settings):
    notify = [].append if notices is None else notices.append
    return prepare(DataSettings(data=list(map(str, paths)), **settings), model, vocab_size, notify)


def documents(model, *paths, notices=None, **settings):
    """Each document's ids and labels, before packing."""
    given = DataSettings(data=list(map(str, paths)), **settings)
    folder, _ = Preparer(given, model, 1 << 20, [].append if notices is None else notices.append, None).corpus(
        given.data
    )
    corpus = Corpus(folder)
    return [tuple(values.tolist() for values in corpus.read(piece)) for piece in corpus.filled_documents()]


def shown(model, *paths, **settings):
    """Each document decoded, with the tokens that have labels in brackets."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    texts = []
    for ids, labels in documents(model, *paths, **settings):
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        runs = itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != -100)
        decoded = [(trained, tokenizer.decode([token for token, _ in run], False)) for trained, run in runs]
        texts.append("".join(f"⟦{text}⟧" if trained else text for trained, text in decoded))
    return texts

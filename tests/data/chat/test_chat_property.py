"""Random chats under random templates: each piece of a row is in the tokens or in a notice, and only the assistant's
are trained. Every piece is a number that stands once, so the tokens alone show what became of it."""

import itertools
import json
import random
import re

import numpy as np
import pytest
from tokenizers import Tokenizer

from plait.data.tokenizing.convert import Converter
from tests.data.chats import MARKERS
from tests.data.fixtures import write_model

# What a notice says for each kind of piece.
NOTICED_AS = {
    "system": "system message",
    "thought": "reasoning",
    "words": "words beside",
    "call": "tool calls",
    "tool": "whose tools",
    "image": "images",
    "column": "columns that are not read",
    "key": "messages' key",
    "option": "chat_template_kwargs",
}
CLOSINGS = ["<|end|>", "<|end|>\n", "</s>", "<|end|></s>", " <|end|>", ""]


def random_template(draw):

    pick = lambda *choices: draw.choice(choices)  # noqa: E731
    gap, closing = pick("", "\n", "\n\n"), draw.choice(CLOSINGS)
    content = pick("m.content", "m.content | trim", "m.content.replace('\n\n', '\n')", "m.content.rstrip()")
    cut = pick("false", "true", "not loop.last", "later_questions")
    thought = pick("", "m.reasoning_content", "m.thinking", "m.reasoning_content and not later_questions")
    name = pick("c.function.name", "c.name")
    arguments = pick("c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments")
    tools = pick("", "{{ tools | tojson }}", "{% for t in tools %}{{ t.function.name }} {% endfor %}")
    system = pick("own turn", "dropped", "last message")
    parts = [
        pick("", "{{ bos_token }}"),
        pick("", "{{ style }}"),
        "{% if tools %}<|system|>" + tools + closing + "{% endif %}",
        "{% for m in messages" + (" if m.role != 'system'" if system != "own turn" else "") + " %}",
        "{% set later_questions = messages[messages.index(m) + 1 :] | selectattr('role', 'eq', 'user') | list %}",
        "<|{{ m.role }}|>{{ " + repr(gap) + " }}",
        pick("", "{{ m.name + ': ' if m.name and m.role == 'user' }}"),
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        * (system == "last message"),
        f"{{% if {thought} %}}<think>{{{{ m.thinking }}}}</think>{{% endif %}}" * bool(thought),
        f"{{% set text = ({content}) %}}",
        f"{{% if m.role == 'tool' %}}{{{{ {pick('text', 'text | tojson')} }}}}",
        pick("", "{% elif m.tool_calls %}"),
        f"{{% elif m.role == 'assistant' and {cut} %}}{{{{ text.split('</think>')[-1]{pick('', '.lstrip()')} }}}}",
        "{% else %}{{ text }}{% endif %}",
        f"{{% for c in (m.tool_calls or []){pick('', '', '[:1]')} %}}",
        "<call>{{ " + name + " }} {{ " + arguments + " }}</call>{% endfor %}",
        pick("{{ " + repr(closing) + " }}", "{{ '<|call|>' if m.tool_calls else " + repr(closing) + " }}"),
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ " + repr(gap) + " }}",
        pick("", "", "<think>"),
        "{% endif %}",
    ]
    return "".join(parts)


class RandomRow:
    def __init__(self, draw):
        self.draw, self.pieces, self.trained_replies = draw, {}, 0  # Each number's kind, and whether it is trained.
        messages = [{"role": "system", "content": self.piece("system")}] if self.maybe() else []
        for _ in range(draw.randint(1, 3)):
            messages.append(self.question())
            for _ in range(draw.choice([0, 0, 1, 2])):
                messages.append(reply := self.reply(calls=draw.randint(1, 2)))
                messages += [{"role": "tool", "content": self.piece("result")} for _ in reply["tool_calls"]]
            messages.append(self.reply(calls=0))
        self.row = {"messages": messages}
        if self.maybe():
            self.row["tools"] = [{"name": self.number("tool"), "description": self.piece("tool")}]
        if self.maybe():
            self.row["note"] = self.piece("column")
        if self.maybe():
            self.row["chat_template_kwargs"] = {"style": self.number("option") + " words"}

    def maybe(self):
        return self.draw.random() < 0.3

    def number(self, kind, trained=False):
        self.pieces[number := str(7000 + len(self.pieces))] = kind, trained
        return number

    def piece(self, kind, trained=False):
        before, after = self.draw.choices(["", "", " ", "\n", "\n\n", ' é"', " yes "], k=2)
        return f"{before}({self.number(kind, trained)}){after}"

    def question(self):
        message = {"role": "user", "content": self.piece("question")}
        if self.maybe():
            image = {"type": "image", "url": self.number("image")}
            message["content"] = [image, {"type": "text", "text": message["content"]}]
        return message | ({"name": self.number("key")} if self.maybe() else {})

    def reply(self, calls):
        trained, kind = self.draw.random() < 0.8, "words" if calls else "answer"
        self.trained_replies += trained
        message = {"role": "assistant"} | ({} if trained else self.draw.choice([{"loss": False}, {"weight": "0"}]))
        thought = f"<think>{self.piece('thought', trained)}</think>" if self.maybe() else ""
        if not thought and self.maybe():
            message[self.draw.choice(["reasoning_content", "thinking", "reasoning"])] = self.piece("thought", trained)
        words = self.piece(kind, trained) if not calls or self.maybe() else ""
        message["content"] = thought + words
        if words and self.maybe():
            flagged = {"type": "text", "text": self.piece(kind), "train": False}
            parts = self.draw.sample([{"type": "text", "text": words}, flagged], 2)
            message["content"] = [{"type": "text", "text": thought}] * bool(thought) + parts
        for _ in range(calls):
            arguments = self.draw.choice([dict, json.dumps])({"at": self.number("call", trained)})
            function = {"name": self.number("call", trained), "arguments": arguments}
            message.setdefault("tool_calls", []).append({"type": "function", "function": function})
        return message


def check(seed, folder, rows=12):
    draw = random.Random(seed)
    source = random_template(draw)
    model = write_model(folder / f"model-{seed}", source, markers=MARKERS)
    tokenizer, convert = Tokenizer.from_file(str(model / "tokenizer.json")), Converter(str(model), 1 << 20, None)
    for _ in range(rows):
        given = RandomRow(draw)
        block = convert([given.row])
        ids, labels = (np.frombuffer(it, np.int32).tolist() for it in (block.ids, block.labels))
        runs = [list(run) for on, run in itertools.groupby(labels, lambda label: label != -100) if on]
        text, trained = tokenizer.decode(ids, False), "|".join(tokenizer.decode(run, False) for run in runs)
        notices = "\n".join(notice for _, notice in block.notices)
        context = f"seed {seed}\n{source!r}\n{given.row}\n{text!r}\n{trained!r}\n{notices}"
        lost = set()
        for number, (kind, is_trained) in given.pieces.items():
            if number in text:
                assert (number in trained) == is_trained, f"{number} {context}"
            else:
                lost.add(kind)
                assert NOTICED_AS[kind] in notices, f"{number} {context}"
        assert len(block.notices) == len(lost), context  # And no notice is needless.
        assert "<|assistant|>" not in trained, context
        assert not re.search(r"<\|(user|tool)\|>(?!\||$)", trained), context
        assert sum(run[-1] in block.stop_tokens for run in runs) == given.trained_replies, context


@pytest.mark.parametrize("seed", range(30))
def test_each_piece_is_in_the_tokens_or_in_a_notice_and_only_the_assistants_are_trained(tmp_path, seed):
    check(seed, tmp_path)


@pytest.mark.sweep
def test_many_more_templates(tmp_path):
    for seed in range(30, 530):
        check(seed, tmp_path)

#!/usr/bin/env python3
"""Writes tests/data/text/chat_cases.json: what transformers renders, or null where it fails."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

DATA = Path(__file__).parents[1] / "data"
QUESTION = {"role": "user", "content": "Why is the sky blue?"}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A <city>, like "東京" & so on'},
        "days": {"type": "array", "description": "Which days", "items": {"type": "integer"}},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It's useful.\nCall it.", "parameters": SCHEMA}}
    for name in ("weather", "tides")
]
ARGUMENTS = {"city": 'São "Paulo"\n', "days": [1, 2.0, None, "it's"], "exact": True, "unit": {"scale": 1e-7}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
THOUGHT = [QUESTION, {"role": "assistant", "content": "<think>\nHmm.\n</think>\n\nScattering."}, QUESTION]
CHATS: list[dict[str, Any]] = [
    {"messages": [QUESTION]},
    {
        "messages": [
            {"role": "system", "content": " Be brief.\r\n"},
            {"role": "user", "content": "\u3000東京 🙂 12\t\n"},
        ]
    },
    {"messages": THOUGHT},
    {"messages": THOUGHT, "variables": {"keep_thinking": True}},
    {"messages": THOUGHT[:2], "add_generation_prompt": False},
    {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]},
    {"messages": [QUESTION], "tools": TOOLS},
    {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call00001", "name": "weather", "content": '{"sky": "clear"}'},
            {"role": "tool", "tool_call_id": "call00001", "name": "weather", "content": "20 °C"},
        ],
        "tools": TOOLS,
    },
    {"messages": [{"role": "narrator", "content": "Later."}]},
]

VARIABLES = {
    "s": " Héllo, wörld 東京\u3000",
    "n": [3, 1, 2],
    "d": {"b": 1, "A": [True, None], "items": "key"},
    "people": [{"name": "bo", "age": 7}, {"name": "Al", "age": 30, "pet": "cat"}, {"name": "cy", "age": 7}],
}
# One a line. Each is printed as a list, so that types show.
EXPRESSIONS = r"""
1 + 2 * 3, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2, 2 ** 10, 2 ** -1, -2 ** 2, 7.5 // 2, -7.5 % 2, true + 1, 1_000
1.0, 1e15, 1e16, 0.0001, 0.00001, 0.1 + 0.2, -0.0, 1.5e300
'a' ~ 1 ~ none ~ missing, 'ab' * 2, 2 * [1], (1,) + (2,), (), 'a' "b", 'a' + ' b ' | trim
0 or 'x', 1 and [], not 1 == 2, 1 < 2 < 2, 1 == 1.0, [1, 2] < [1, 3], 'a' >= 'a', (1,) == [1], d == dict(d)
'ö' in s, 4 not in n, 'b' in d, 1 in missing, 1 if false, 1 if false else 2 if false else 3
s[2], s[-2], s[1:4], s[::-1], n[5], n[-1], n[1:], n[:-1], n[::2], n[9:-9:-1], n.0, none.x, d.nothing
d['items'], d.items is callable, d.get('z'), d.get('z', 5), d.keys() | list, d.values() | list, d.items() | list
"it's", 'say "hi"', 'both \' "', '\x01\t\n\\ \u00a0 \U0001F642 \101 \d \u200d', {'a': {1: (2,)}}
d | tojson, s | tojson, '\x01\b\f"\\<\x7f' | tojson, {1: 2.0, none: ()} | tojson
d | tojson(indent=2), [{}, []] | tojson(indent=1), d | tojson(sort_keys=true, separators=(',', ':'))
'é🙂\x7f' | tojson(ensure_ascii=true), n | tojson(indent=0)
s.strip(), s.lstrip(' H'), s.rstrip('\u3000京'), s | trim, 'xax' | trim('x'), none | trim, missing | trim
s.split(), s.split(none, 1), 'a,b,,c'.split(','), 'a,b,c'.split(',', 1), 'a,b,c'.rsplit(',', 1), ''.split(',')
s.startswith((' H', 'x')), s.endswith('x'), s.find('w'), s.rfind('l'), s.find('z'), s.count('l')
'a\r\nb\n'.splitlines()
s.replace('l', 'L', 2), 'aé'.replace('', '-'), 12 | replace(1, 3), 'ab'.removeprefix('a'), 'ab'.removesuffix('a')
s | upper, 'Straße' | upper, 'ΟΔΟΣ İ' | lower, 'éCOLE x' | capitalize, "it's a-b (cD)" | title, '-'.join(['a', 'b'])
'{} {{}} {x} {}'.format(1, 'b', x=none), '{1}{0}'.format(1, 2), '%s=%d%% %r' % ('a', 1, 'b'), '%s' | format(n)
s | length, d | length, missing | length, n | first, n | last, [] | first, n | reverse | list, d | list, 'ab' | list
n | sort, n | sort(reverse=true), people | sort(attribute='name') | join(',', attribute='name'), d | dictsort
n | min, n | max, n | sum, people | sum('age'), people | max(attribute='age'), ['a', 'A', 1, 1.0] | unique | list
people | selectattr('pet') | list, people | rejectattr('age', '>', 7) | map(attribute='name') | map('upper') | list
people | map(attribute='pet', default='-') | list
n | select('odd') | list, n | reject('in', [1]) | list, none | select | list
'yes' if [] | select else 'no', 'yes' if {}.items() else 'no', missing | items | list
missing | default('x'), none | default('x'), '' | default('x', true), missing | d, missing | default(none)
'12' | int, ' 1.9 ' | int, 'x' | int(5), -1.9 | int, '2.5' | float, none | float, -3 | abs, n | string, true | string
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('>', blank=true)
'<a>' | e, '<' + '<' | safe, '<' ~ '<' | safe, ('<' | safe | trim) + '"'
missing is defined, missing is iterable, missing is sequence, d is sequence, d is mapping, s is iterable, 1 is iterable
true is number, true is integer, 1 is true, none is none, 1.0 is float, 4 is divisibleby 2
3 is not even, 0 is sameas false
range(3) | list, range(5, 0, -2) | list, range(1, 4)[-1], dict(a=1), namespace(a=1).a, strftime_now('%%')
bos_token, eos_token, pad_token, unk_token, tools, documents, add_generation_prompt
missing.x
missing + 1
'a' + 1
'a' + none
1 / 0
1 in 'a'
1 < 'a'
none | length
n | select | length
n.append(1)
d.pop('b')
missing | tojson
none | list
range(200000)
"""
STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\nc\n",
    "  {% if true %} a {% endif %}  {% if true %}b{% endif %}\n\n",
    "a \n {%- if true -%} \n b \n {{- 1 -}} \n c {%+ endif +%}\nd\n  {%+ if true %}e{% endif %}",
    "a\n  {# note #}\nb {#- note -#} c\n  {{ 1 }}\nd { } }} %}",
    "a\r\n{% if true %}\r\n{{ 'b\r\nc' }}\r{% endif %}\r\n",
    "{{ {'a': {'b': '}}'}}}}",
    "{% set x = 1 %}{% for i in n %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}",
    "{% if 1 %}{% set y = 2 %}{% endif %}{{ y }}",
    "{% for i in n %}{{ [loop.index, loop.revindex, loop.revindex0, loop.length] }}{% endfor %}",
    "{% for i in n %}{{ [loop.previtem, loop.nextitem] }}{% endfor %}",
    "{% for i in n if i > 1 %}{{ i }}{{ loop.last }}{% endfor %}{% for i in [] %}a{% else %}b{% endfor %}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 4 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for i in n %}{% break %}{% else %}b{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{% for k in d %}{{ loop.index }}{% endfor %}{{ loop.index ~ c }}{% endfor %}",
    "{% set a, b = 1, 2 %}{% set t | upper | trim %} x{{ a }}{{ b }} {% endset %}{{ t }}",
    "{% filter lower %}AB{% endfilter %}",
    "{% macro f(a, b=a + 1, c=0) %}{{ a }}{{ b }}{{ c }}{{ g }}{% endmacro %}{% set g = 'g' %}{{ f(1) + f(1, c=5) }}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{{ i }}{% endmacro %}{% for i in [7] %}{{ f(3) }}{% endfor %}",
    "{% set odd = n | select('odd') %}{{ odd | first }}{{ odd | list }}{{ odd | list }}",
    "{% generation %}{% set x = 1 %}a{% endgeneration %}{{ x }}",
    "{% if false %}{{ 1 | no_such_filter }}{% endif %}ok",
    "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}",
    "{% set d.b = 2 %}",
    "{% set a, b = n %}",
    "{% if true %}",
    "{% endif %}",
    "{% break %}",
    "{{ 1 + }}",
    "{{ 'a }}",
]


def render(tokenizer: Any, template: str, chat: dict[str, Any]) -> str | None:
    try:
        return tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            chat_template=template,
            add_generation_prompt=chat.get("add_generation_prompt", True),
            tokenize=False,
            **chat.get("variables", {}),
        )
    except Exception:
        return None


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(DATA / "tiny-lfm2")
    files = ["text/tools.jinja", "tiny-lfm2/chat_template.jinja"]
    snippets = ["{{ [" + line + "] }}" for line in EXPRESSIONS.strip().splitlines()] + STATEMENTS
    cases = {
        "chats": CHATS,
        "files": {name: [render(tokenizer, (DATA / name).read_text(), chat) for chat in CHATS] for name in files},
        "variables": VARIABLES,
        "snippets": {s: render(tokenizer, s, {"messages": [QUESTION], "variables": VARIABLES}) for s in snippets},
    }
    (DATA / "text/chat_cases.json").write_text(json.dumps(cases, ensure_ascii=False, indent=1) + "\n")


if __name__ == "__main__":
    main()

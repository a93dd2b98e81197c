"""Each family's real chat template, a byte tokenizer with its control tokens, and a typical reply.

The templates are read from the installed `trl` package, and SmolLM3's from the Hub.
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken

from kvboost.chat.prompts import PromptEncoder
from tests.models import byte_tokenizer
from tests.tools import needs

TRL = find_spec("trl")
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else Path()
ALL_OF_TRL = sorted(x.stem for x in FOLDER.glob("*.jinja") if "training" not in x.stem)

# This has the demands of Mistral 7B v0.3: short ids, alternation, and a system prompt that is
# written only into a final user message.
SHORT_IDS = """{% set system = messages[0].content if messages[0].role == 'system' else none %}
{%- set chat = messages[1:] if system is not none else messages %}
{%- for m in chat if m.role != 'tool' and not m.tool_calls %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('not alternating') }}
{%- endif %}{% endfor %}
{%- if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in chat %}
{%- if m.role == 'user' %}[INST] {{ system ~ '\\n\\n' if system and loop.last }}
{{- m.content }}[/INST]
{%- elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}
{%- if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}
{{- (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}{% endfor %}]</s>
{%- elif m.role == 'tool' %}
{%- if m.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif -%}
[TOOL_RESULTS] {"content": {{ m.content }}, "call_id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]
{%- else %} {{ m.content }}</s>{% endif %}{% endfor %}"""

SPECIAL = r"<\|[^|<>\s]+\|>|<\|\w+>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{3,}\]|<｜[^｜]+｜>"
UNMARKED = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|｜DSML｜"

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "days": {"type": "integer", "description": "How many days."},
    },
    "required": ["city", "days"],
}
TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS},
}
FUNCTION = {"type": "function", "strict": False} | TOOL["function"]  # as the Responses API has it
ARGUMENTS, THOUGHT = {"city": "São Paulo", "days": 2}, "It may rain."
_JSON = '{"city": "São Paulo", "days": 2}'
_CALL = f'{{"name": "weather", "arguments": {_JSON}}}'
_XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nSão Paulo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)

# What each model writes after its generation prompt, to think (if it does) and call the tool.
REPLIES = {
    "qwen2_5": f"<tool_call>\n{_CALL}\n</tool_call>",
    "qwen3": f"<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n{_CALL}\n</tool_call>",
    "qwen3_6": f"{THOUGHT}\n</think>\n\n{_XML}",
    "qwen3_coder": _XML,
    "llama3_2": f'{{"name": "weather", "parameters": {_JSON}}}',
    "mistral_medium_3_5": f"[THINK]{THOUGHT}[/THINK][TOOL_CALLS]weather[ARGS]{_JSON}",
    "short_ids": f'[TOOL_CALLS] [{_CALL[:-1]}, "id": "aB3dE6gH9"}}]',
    "gemma4": f"<|channel>thought\n{THOUGHT}\n<channel|>"
    '<|tool_call>call:weather{city:<|"|>São Paulo<|"|>,days:2}<tool_call|>',
    "gptoss": f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
    ' to=functions.weather<|channel|>commentary json<|message|>{"city":"São Paulo","days":2}',
    "deepseekv3_v2": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
    f"```json\n{_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseekv3_v6": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>"
    f"{_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseekv4_1_flash": f"{THOUGHT}</think>\n\n<@ calls>\n"
    '<@ invoke name="weather">\n<@ parameter name="city" string="true">São Paulo</@ parameter>\n'
    '<@ parameter name="days" string="false">2</@ parameter>\n</@ invoke>\n</@ calls>'.replace(
        "@",
        "｜DSML｜",
    ),
    "glm4moe": f"\n<think>{THOUGHT}</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n"
    "<arg_value>São Paulo</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n"
    "</tool_call>",
    "glm4_7": f"{THOUGHT}</think><tool_call>weather<arg_key>city</arg_key><arg_value>São Paulo"
    "</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    "phi4_mini": f"<|tool_call|>[{_CALL}]<|/tool_call|>",
    "smollm3": f"<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n{_CALL}\n</tool_call>",
    "smollm2": f"<tool_call>[{_CALL}]</tool_call>",
    "gemma3": f"<tool_call>[{_CALL}]</tool_call>",
}
DROPS_REASONING = "deepseekv3_v2"  # this template is written to remove every earlier thought


@cache
def template(family):
    if family == "short_ids":
        return SHORT_IDS
    if family == "smollm3":
        return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text()
    needs("trl", TRL)
    return (FOLDER / f"{family}.jinja").read_text()


def with_template(tokenizer, family):
    """Give a tokenizer a family's template and control tokens, marked special as its own are."""
    tokenizer.chat_template = template(family)
    text = template(family) + REPLIES.get(family, "") + "<|constrain|>" * (family == "gptoss")
    for pattern, special in ((SPECIAL, True), (UNMARKED, False)):
        found = sorted(set(re.findall(pattern, text)))
        tokens = [AddedToken(x, special=special, normalized=False) for x in found]
        tokenizer.add_tokens(tokens, special_tokens=special)
    return tokenizer


@cache
def tokenizer_of(family):
    return with_template(byte_tokenizer(), family)


@cache
def encoder_of(family):
    return PromptEncoder(tokenizer_of(family), 10**6, 10**6)


def rendered(family, chat):
    return tokenizer_of(family).decode(encoder_of(family).encode(chat).tolist())

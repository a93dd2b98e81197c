import pytest

from kvboost.chat.prompts import PromptEncoder
from kvboost.chat.tools import Call, ToolCallParser
from tests.models import byte_tokenizer

CALL, ONE = '{"name": "f", "arguments": {"a": "</tool_call>"}}', [Call("f", {"a": "</tool_call>"})]


@pytest.mark.parametrize("size", [1, 3, 999])
@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", "", ONE),
        (f"So:\n<tool_call>[{CALL}, {CALL}]</tool_call>", "So:", ONE * 2),
        (f" [{CALL}]", "", ONE),
        (CALL.replace("arguments", "parameters"), "", ONE),
        (CALL.replace('"f"', '"g"'), None, []),
        (f"<tool_call>{CALL[:-1]}", None, []),
        ('{"name": "f", "arguments": {"a": NaN}}', None, []),
        (f"As in {CALL}, a <tool or <tool_ \n", None, []),
        (f"<tool_call>{CALL}</tool_call>\nDone.", "\nDone.", ONE),
        ('{"name": "f", "arguments": {"a": 1e999}}', None, []),
        ("[1] says so", None, []),
        ("[]", None, []),
        ("[" * 5000, None, []),
    ],
)
def test_calls_are_parsed_however_the_stream_is_split_and_the_rest_stays_text(
    written, text, calls, size
):
    reader = ToolCallParser({"f": lambda _: True})
    given = "".join(reader.add(written[at : at + size]) for at in range(0, len(written), size))
    rest, found = reader.finish()
    assert (given + rest, found) == (written if text is None else text, calls)


def test_tools_go_through_a_template_that_knows_them_and_are_spelled_out_for_one_that_does_not():
    tokenizer, tools = byte_tokenizer(), [{"type": "function", "function": {"name": "look"}}]
    call = {"function": {"name": "look", "arguments": {}}}
    chat = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "seen"}]

    def rendered():
        return tokenizer.decode(PromptEncoder(tokenizer, 258, 999).encode(chat, tools=tools))

    assert '<tools>[{"type": "function", "function": {"name": "look"}}]' in rendered()
    assert '[assistant]<tool_call>[{"name": "look", "arguments": {}}]</tool_call>' in rendered()
    assert "[user]<tool_response>seen" in rendered()
    tokenizer.chat_template = (
        "{{ tools | length }} {{ messages[0].tool_calls | length }} {{ messages[1].role }}"
    )
    assert rendered() == "1 1 tool"

import json
from datetime import date
from functools import partial
from unittest.mock import Mock

import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from paddlewheel.runner.text.template import ChatTemplate
from paddlewheel.runner.text.tokenizer import Tokenizer
from paddlewheel.runner.text.turns import plain_turns
from tests.checkpoints import tiny_checkpoint

DAY = date(2031, 3, 9)
HELLO = [{"role": "user", "content": "Hello"}]


def template_of(folder, **settings):
    file = tiny_checkpoint(folder) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return ChatTemplate.of(Checkpoint.open(folder))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
@pytest.mark.slow
def test_published_templates_give_the_tokens_that_transformers_gives(name, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: DAY))
    checkpoint = Checkpoint.open(name)
    template, tokenizer = ChatTemplate.of(checkpoint), Tokenizer(checkpoint)
    oracle = AutoTokenizer.from_pretrained(checkpoint.folder)
    talk = [*HELLO, {"role": "assistant", "content": "Grüezi! "}, {"role": "user", "content": "{{ x }} <b>&\n你好"}]
    for messages in (HELLO, talk, [{"role": "system", "content": "Be brief."}, *talk]):
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)
        assert tokenizer.encode(template.render(messages, {}, DAY), add_special_tokens=False) == expected["input_ids"]


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}{{ '<go>' if add_generation_prompt }}"
CALLS = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}ARGUMENTS{% endfor %}{% endfor %}"


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}]


def oracle_of(folder):
    from transformers import PreTrainedTokenizerFast

    return partial(PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template, tokenize=False)


@pytest.mark.parametrize("source", [TURNS, TURNS.replace("m.content", "m.content | trim")], ids=["kept", "trimmed"])
@pytest.mark.slow
def test_a_started_turn_is_continued_as_in_transformers(tmp_path, source):
    template, oracle = template_of(tmp_path, chat_template=source), oracle_of(tmp_path)
    for start in ("The river", "The river ", " a\n\n", "", "Hello", "</>", ">"):
        messages = [*HELLO, {"role": "assistant", "content": start}]
        expected = oracle(messages, continue_final_message=True)
        assert template.render(messages, {"continue_final_message": True}, DAY) == expected


def test_a_turn_is_not_continued_if_it_is_left_out_or_a_new_one_is_asked_for(tmp_path):
    with pytest.raises(ValueError, match="both true"):
        template_of(tmp_path).render(HELLO, {"continue_final_message": True, "add_generation_prompt": True}, DAY)
    with pytest.raises(ValueError, match="leaves out the last turn"):
        template_of(tmp_path, chat_template="{{ messages[0].content }}").render(
            HELLO * 2, {"continue_final_message": True}, DAY
        )


@pytest.mark.slow
def test_tools_choose_the_template_that_is_named_for_them_as_in_transformers(tmp_path):
    named = [{"name": "default", "template": TURNS}, {"name": "tool_use", "template": "{{ tools | tojson }}" + TURNS}]
    template, oracle = template_of(tmp_path, chat_template=named), oracle_of(tmp_path)
    for tools in (None, TOOLS):
        assert template.render(HELLO, {"tools": tools}, DAY) == oracle(HELLO, tools=tools, add_generation_prompt=True)


@pytest.mark.parametrize(
    "printed",
    [
        "{{ c.function.arguments | tojson }}",
        "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}",
    ],
)
@pytest.mark.slow
def test_arguments_given_as_text_come_out_as_an_object_does_in_transformers(tmp_path, printed):
    template, oracle = template_of(tmp_path, chat_template=CALLS.replace("ARGUMENTS", printed)), oracle_of(tmp_path)
    for text, arguments in (('{"a":1, "é": ["b"]}', {"a": 1, "é": ["b"]}), ("", {})):
        assert template.render(calling(text), {}, DAY) == oracle(calling(arguments))


def test_arguments_stay_text_for_a_template_that_takes_them_so(tmp_path):
    template = template_of(tmp_path, chat_template=CALLS.replace("ARGUMENTS", "{{ ' ' + c.function.arguments }}"))
    assert template.render(calling('{"a":1}'), {}, DAY) == 'Hello {"a":1}'


def test_arguments_are_parsed_for_a_template_that_has_braces_of_its_own(tmp_path):
    fields = "{% if given is mapping %}{% for k in given %}{{ k }}:{{ given[k] }}{% endfor %}{% else %}{{ given }}"
    printed = "{% set given = c.function.arguments %}{{ ' call{' }}" + fields + "{% endif %}}"
    template = template_of(tmp_path, chat_template=CALLS.replace("ARGUMENTS", printed))
    assert template.render(calling('{"a":1}'), {}, DAY) == "Hello call{a:1}"


def test_a_template_may_stand_in_a_named_list(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert template_of(tmp_path, chat_template=named).render(HELLO, {}, DAY) == "plain"
    with pytest.raises(SetupError, match=r"chat_template.*Name one of the templates default"):
        template_of(tmp_path, chat_template=named[:1])


def test_a_template_file_wins_and_may_be_saved_on_windows(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes("\ufeff{% if true %}\r\né\r\n{% endif %}\r\n".encode())
    assert template_of(tmp_path).render(HELLO, {}, DAY) == "é\n"


def test_a_checkpoint_may_have_no_template(tmp_path):
    assert template_of(tmp_path, chat_template=None) is None
    (tmp_path / "tokenizer_config.json").unlink()
    assert ChatTemplate.of(Checkpoint.open(tmp_path)) is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\n  a\n  {% endif %}\nb", "  a\nb"),
        ("{{ strftime_now('%d %b %Y') }}", "09 Mar 2031"),
        ("{{ {'z': '<é>', 'a': 1} | tojson }} {{ [1] | tojson(indent=1) }}", '{"z": "<é>", "a": 1} [\n 1\n]'),
        (
            "{% for n in range(9) %}{% if n == 3 %}{% break %}{% endif %}{{ n }}{% continue %}!{% endfor %}",
            "012",
        ),
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}!{% endfor %}", "Hello!"),
        ("{{ bos_token }}{{ eos_token }}{{ unk_token }}", "<|start|><|end|>"),
        ("{{ add_generation_prompt }} {{ tools is none }} {{ documents is none }}", "True True True"),
    ],
)
def test_templates_have_what_transformers_gives_them(source, expected):
    assert ChatTemplate(source, {"bos_token": "<|start|>", "eos_token": "<|end|>"}).render(HELLO, {}, DAY) == expected


def test_special_tokens_may_be_objects_or_stand_in_their_own_file(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"unk_token": {"content": "<unk>"}}))
    template = template_of(tmp_path, chat_template="{{ bos_token }}{{ unk_token }}", bos_token={"content": "<s>"})
    assert template.render(HELLO, {}, DAY) == "<s><unk>"


def test_variables_reach_the_template(tmp_path):
    source = "{{ enable_thinking is false }} {{ add_generation_prompt }}"
    variables = {"enable_thinking": False, "add_generation_prompt": False}
    assert template_of(tmp_path, chat_template=source).render(HELLO, variables, DAY) == "True False"


def test_content_may_be_a_list_of_text_parts(tmp_path):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert (
        template_of(tmp_path).render(plain_turns(messages), {}, DAY)
        == "<|start|>user\na\nb<|end|>\n<|start|>assistant\n"
    )


def test_a_turn_that_only_calls_tools_needs_no_content(tmp_path):
    template = template_of(tmp_path, chat_template="{{ messages[0].content + messages[0].tool_calls[0].id }}")
    turns = plain_turns([{"role": "assistant", "content": None, "tool_calls": [{"id": "7"}]}])
    assert template.render(turns, {}, DAY) == "7"


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "at least one turn"),
        ("Hello", "must be a list"),
        ([*HELLO, "Hello"], r"messages\[1\] must be an object"),
        ([{"content": "Hello"}], '"role"'),
        ([{"role": "user"}], r"messages\[0\].content must be text.*None"),
        ([{"role": "user", "content": 7}], "must be text.*7"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "a"}]}], "holds image.*image_url.*tower"),
        ([{"role": "user", "content": [{"type": "image", "text": ""}]}], "part for an image, but no image"),
        ([{"role": "user", "content": "What is it?", "images": ["cat.png"]}], r"messages\[0\].images holds image"),
        ([{"role": "user", "content": [{"type": "file"}]}], "only parts like.*file"),
    ],
)
def test_malformed_messages_are_explained(messages, words):
    with pytest.raises(ValueError, match=words):
        plain_turns(messages)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_fails_that_row(source, words):
    with pytest.raises(ValueError, match=f"chat template refused.*{words}"):
        ChatTemplate(source, {}).render(HELLO, {}, DAY)


def test_a_template_that_does_not_parse_is_refused_with_its_line(tmp_path):
    with pytest.raises(SetupError, match=r"at line 2.*input.chat=false"):
        template_of(tmp_path, chat_template="a\n{% endfor %}")

"""Published chat templates, from a row to its prompt. The oracle is transformers.

They are those in ../shared/published and, where the benchmarks' peers are installed, a few of llama.cpp's copies.
"""

import json
from datetime import date
from functools import cache
from unittest.mock import Mock

import pytest

from benchmarks.peers.install import LLAMA_SOURCE
from tests.checkpoints import PUBLISHED, tiny_checkpoint
from tests.runner.prompts.prompting import Model

DAY = date(2024, 2, 29)  # as `Model` has it

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PUBLISHED.is_dir(), reason="../shared/published is absent")]


def template_in(folder):
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text("utf-8")
    files = [folder / name for name in ("tokenizer_config.json", "chat_template.json")]
    return next(filter(None, (json.loads(it.read_bytes()).get("chat_template") for it in files if it.exists())), None)


_COPIES = {
    "LiquidAI--LFM2-8B-A1B": "LFM2-8B-A1B",
    "LiquidAI--LFM2.5-1.2B-Instruct": "LFM2.5-Instruct",
    "LiquidAI--LFM2.5-1.2B-Thinking": "LFM2.5-Instruct",
    "LiquidAI--LFM2.5-8B-A1B": "LFM2.5-8B-A1B",
    "ibm-granite--granite-4.0-h-tiny": "ibm-granite-granite-4.0",
    "mistralai--Ministral-3-14B-Reasoning-2512": "mistralai-Ministral-3-14B-Reasoning-2512",
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nvidia--NVIDIA-Nemotron-Nano-9B-v2": "NVIDIA-Nemotron-Nano-v2",
    "zai-org--GLM-4.7-Flash": "GLM-4.7-Flash",
}
_FILES = {name: LLAMA_SOURCE / f"models/templates/{stem}.jinja" for name, stem in _COPIES.items()}
SOURCES = {name: file.read_text("utf-8") for name, file in _FILES.items() if file.exists()}
SOURCES |= {folder.name: source for folder in sorted(PUBLISHED.glob("*--*")) if (source := template_in(folder))}
NAMES = list(SOURCES)

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": CITY}}]
QUESTION = {"role": "user", "content": "Is it <b>warm</b> in Zürich? {{ x }}"}
SYSTEM, AGAIN = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "And now?"}
REPLY = {"role": "tool", "tool_call_id": "a1b2c3d4e", "name": "weather", "content": "21 degrees"}


def answer(content="It is.", **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(arguments):
    return [{"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": arguments}}]


AS_OBJECT, AS_TEXT = calls({"city": "Bern"}), calls('{"city": "Bern"}')
CONVERSATIONS = {
    "plain": ([QUESTION], {}),
    "system": ([SYSTEM, QUESTION], {}),
    "several turns": ([QUESTION, answer(), AGAIN], {}),
    "thinking on": ([QUESTION], {"enable_thinking": True, "thinking": True}),
    "earlier thinking": ([QUESTION, answer("<think>\nHm.\n</think>\n\nIt is."), AGAIN], {}),
    "tools": ([QUESTION], {"tools": TOOLS}),
}
# What a model that has no switch, and always thinks, needs after its prompt before it answers.
EMPTY_THOUGHTS = {
    "Qwen--QwQ-32B": "\n</think>\n\n",
    "Qwen--Qwen3-4B-Thinking-2507": "\n</think>\n\n",
    "allenai--Olmo-3-7B-Think": "\n</think>\n\n",
    "deepseek-ai--DeepSeek-R1": "\n</think>\n\n",
    "deepseek-ai--DeepSeek-R1-Distill-Qwen-32B": "\n</think>\n\n",
    "deepseek-ai--DeepSeek-R1-0528": "<think>\n\n</think>\n\n",
    "deepseek-ai--DeepSeek-R1-0528-Qwen3-8B": "<think>\n\n</think>\n\n",
    "LiquidAI--LFM2.5-1.2B-Thinking": "<think>\n\n</think>\n\n",
    "LiquidAI--LFM2.5-8B-A1B": "<think>\n\n</think>\n\n",
    "mistralai--Ministral-3-14B-Reasoning-2512": "[THINK]\n\n[/THINK]",
    "nvidia--NVIDIA-Nemotron-Nano-9B-v2": "\n</think>\n\n",
    "openai--gpt-oss-20b": "<|channel|>final<|message|>",
}
OFF = {"enable_thinking": False, "thinking": False}


class Published:
    """A tiny checkpoint with a published template. Its vocabulary spells the template's marks in bytes."""

    def __init__(self, name, folder):
        from transformers import PreTrainedTokenizerFast

        families = {"gpt-oss": "gpt_oss", "gemma-4": "gemma4_text", "LFM2": "lfm2"}
        family = next((family for part, family in families.items() if part in name), "llama")
        tiny_checkpoint(folder, family)
        self.source = SOURCES[name]
        if (PUBLISHED / name / "chat_template.jinja").exists():
            (folder / "chat_template.jinja").write_text(self.source, "utf-8")
        else:
            settings = json.loads((folder / "tokenizer_config.json").read_text())
            (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": self.source}))
        self._model, self._oracle = Model(folder), PreTrainedTokenizerFast.from_pretrained(folder)
        self._tools = TOOLS if "Hermes" in name else None  # this is its template for tools, which needs some
        self._prompter = self._model.prompter(context=100_000)

    def theirs(self, messages, **variables):
        """None if the template refuses."""
        variables = {"tools": self._tools} | variables
        try:
            return self._oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)
        except Exception:
            return None

    def ours(self, messages, tools=None, fields=None, **variables):
        """The prompt, or a ValueError with the row's error."""
        tools = tools or (messages and self._tools)
        row = {"messages": messages, "tools": tools, "chat_template_kwargs": variables} | (fields or {})
        request = self._model.task_of(self._prompter, row).request
        return ValueError(request) if isinstance(request, str) else self._model.text(request.prompt)


@pytest.fixture(scope="module")
def all_published(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: DAY))
        yield cache(lambda name: Published(name, tmp_path_factory.mktemp("published") / name))


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def it(all_published, name):
    return all_published(name)


def test_the_templates_are_found():
    assert len(SOURCES.keys() - _COPIES) == 48


def test_each_conversation_gets_the_text_that_transformers_gives(it, name):
    for kind, (messages, variables) in CONVERSATIONS.items():
        ours, theirs = it.ours(messages, **variables), it.theirs(messages, **variables)
        if theirs is None:
            assert "refused the messages" in str(ours), kind
        elif kind == "system" and SYSTEM["content"] not in theirs:
            assert "leaves out the 'system' turn" in str(ours)
        elif kind == "tools" and "weather" not in theirs:
            assert ("weather" if "Phi-4-mini" in name else "leaves out tools") in str(ours)
        else:
            assert ours == theirs, kind


def test_a_call_and_its_reply_get_the_text_that_transformers_gives_for_the_form_that_the_template_takes(it, name):
    forms = [answer(content, tool_calls=given) for content in ("", None) for given in (AS_OBJECT, AS_TEXT)]
    texts = [it.theirs([QUESTION, form, REPLY]) or "" for form in forms]
    whole = [text for text in texts if "Bern" in text and "21 degrees" in text and '\\"city' not in text]
    for form in forms:
        ours = it.ours([QUESTION, form, REPLY])
        if whole:
            assert ours in whole
        elif not isinstance(ours, ValueError):  # a few expect a past call as the turn's text
            assert (
                name.startswith(("HuggingFaceTB", "ibm-granite", "Liquid")) and "Bern" in ours and "21 degrees" in ours
            )


def test_our_own_answer_comes_back_as_a_turn(it):
    expected = it.theirs([QUESTION, answer(), AGAIN])
    for fields in ({"reasoning": None, "tool_calls": []}, {"tool_calls": None}, {"reasoning": ""}):
        assert it.ours([QUESTION, answer(**fields), AGAIN]) == expected
    named = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Hm.")
    assert it.ours([QUESTION, answer(reasoning="Hm."), AGAIN]) == it.theirs([QUESTION, answer(**named), AGAIN])


def test_our_own_call_comes_back_with_its_reasoning(it):
    if isinstance(it.ours([QUESTION, answer("", tool_calls=AS_TEXT), REPLY]), ValueError):
        assert not any(
            "Bern" in (it.theirs([QUESTION, answer(text, tool_calls=AS_OBJECT), REPLY]) or "") for text in ("", None)
        )
        return
    named = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Hm, Bern.")
    is_read = "Hm, Bern." in (it.theirs([QUESTION, answer("", tool_calls=AS_OBJECT, **named), REPLY]) or "")
    for text in ("", "Let me look."):
        ours = it.ours([QUESTION, answer(text, reasoning="Hm, Bern.", tool_calls=AS_TEXT), REPLY])
        assert "21 degrees" in ours and ("Hm, Bern." in ours) == is_read


def test_a_developer_turn_joins_the_system_turn(it):
    joined = SYSTEM | {"content": "Be brief.\n\nUse French."}
    ours = it.ours([SYSTEM, {"role": "developer", "content": "Use French."}, QUESTION])
    assert str(ours) == str(it.ours([joined, QUESTION]))
    assert isinstance(ours, ValueError) or ours == it.theirs([joined, QUESTION])


@pytest.mark.parametrize("fields", [{"choices": ["yes", "no"]}, {"json_schema": {}}, {"continuation": "yes"}], ids=min)
def test_a_constraint_starts_where_the_answer_does(it, name, fields):
    expected = it.theirs([QUESTION], **OFF) + EMPTY_THOUGHTS.get(name, "")
    if name.startswith(("zai-org--GLM-4.5", "zai-org--GLM-4.6")):  # their answers start on a new line
        expected += "\n"
    assert it.ours([QUESTION], fields=fields) == expected
    assert it.ours([QUESTION], fields=fields, enable_thinking=False) == expected


def test_thinking_is_switched_off_whatever_the_template_calls_that(it, name):
    assert it.ours([QUESTION], enable_thinking=False) == it.theirs([QUESTION], **OFF) + EMPTY_THOUGHTS.get(name, "")


@pytest.mark.parametrize("name", [name for name in NAMES if "Hermes" not in name])
def test_a_prompt_that_transformers_has_formatted_is_not_wrapped_again(it):
    for messages in ([QUESTION], [SYSTEM, QUESTION, answer(), AGAIN]):
        for variables in ({}, OFF):
            if text := it.theirs(messages, **variables):
                for saved in (text, text.strip()):
                    assert it.ours(None, fields={"prompt": saved}) == text.lstrip()

import json
import re

import pytest
import tokenizers

from paddlewheel.ops import SetupError
from paddlewheel.runner.settings.input import InputSettings
from paddlewheel.runner.settings.sampling import SamplingParams
from paddlewheel.runner.text.tokenizer import Tokenizer
from tests.checkpoints import CHAT_TEMPLATE, END, START, tiny_checkpoint
from tests.jobs import Jobs
from tests.runner.prompts.prompting import Model, chat, turn


@pytest.fixture
def llama(tmp_path):
    return Model(tiny_checkpoint(tmp_path))


@pytest.fixture
def t5(tmp_path):
    return Model(tiny_checkpoint(tmp_path, "t5"))


def test_text_becomes_a_user_turn_unless_chat_is_off(llama):
    assert llama.prompt({"prompt": "hi"}) == chat("hi")
    assert llama.prompt({"prompt": "hi"}, chat=False) == "hi"
    assert llama.prompt({"messages": [{"role": "user", "content": "hi"}]}, chat=False) == chat("hi")
    assert llama.task({"prompt_token_ids": [5, 6]}).request.prompt == [5, 6]


def test_a_system_turn_is_added_only_where_the_row_has_none(llama):
    user = {"role": "user", "content": [{"type": "text", "text": "hi"}]}
    assert llama.prompt({"prompt": "hi"}, system="S") == turn("system", "S") + chat("hi")
    assert llama.prompt({"messages": [user]}, system="S") == turn("system", "S") + chat("hi")
    for role in ("system", "developer", "System "):
        own = [{"role": role, "content": "own"}, user]
        assert llama.prompt({"messages": own}, system="S") == turn("system", "own") + chat("hi")


def only_roles(model, *roles):
    source = CHAT_TEMPLATE.replace("in messages", f"in messages if message.role in {list(roles)}")
    (model.folder / "chat_template.jinja").write_text(source)


def talk(**turns):
    return [{"role": role, "content": text} for role, text in turns.items()]


def test_a_developer_turn_counts_as_system_wherever_it_stands(llama):
    only_roles(llama, "system", "user", "assistant")
    for turns in (talk(system="A", developer="B", user="C"), talk(developer="A", system="B", user="C")):
        assert llama.prompt({"messages": turns}) == turn("system", "A\n\nB") + chat("C")
    prompt = llama.prompt({"messages": [*talk(user="A", developer="B"), *talk(user="C")]})
    assert prompt == turn("user", "A") + turn("system", "B") + chat("C")


def test_a_turn_that_the_template_leaves_out_fails_its_row_by_name(llama):
    only_roles(llama, "user", "assistant")
    assert "leaves out the 'tool' turn 'hi'" in llama.task({"messages": talk(tool="hi", user="hi")}).request
    assert "leaves out the 'human' turn" in llama.task({"q": talk(human="hi")}, column="q").request
    assert "leaves out the 'system' turn 'S'" in llama.task({"prompt": "hi"}, system="S").request
    assert llama.prompt({"messages": talk(system="", user="hi")}) == chat("hi")


def test_tool_calls_must_reach_the_prompt_but_the_text_beside_them_need_not(llama):
    messages = [*talk(user="hi"), {"role": "assistant", "content": "Wait.", "tool_calls": [{"name": "f"}]}]
    assert "leaves out tool_calls" in llama.task({"messages": messages}).request
    source = "{% for m in messages %}{{ m.tool_calls[0].name if m.tool_calls else m.content }}{% endfor %}"
    (llama.folder / "chat_template.jinja").write_text(source)
    assert llama.prompt({"messages": messages}) == "hif"


def test_a_template_may_drop_the_thinking_of_earlier_turns(llama):
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] | upper }}{% endfor %}"
    (llama.folder / "chat_template.jinja").write_text(source)
    assert llama.prompt({"messages": talk(assistant="<think>hm</think>a", user="b")}) == "AB"


@pytest.mark.parametrize("in_batch", [False, True])
def test_a_row_says_whether_its_last_turn_is_continued_closed_or_answered(llama, in_batch):
    def prompt(**flags):
        row = {"messages": talk(user="hi", assistant="The river"), **flags}
        return llama.prompt({"custom_id": "a", "url": "/v1/chat/completions", "body": row} if in_batch else row)

    started = chat("hi") + "The river"
    assert prompt(continue_final_message=True) == started
    assert prompt(continue_final_message=True, add_generation_prompt=False) == started
    assert prompt(chat_template_kwargs={"continue_final_message": True}) == started
    assert prompt(add_generation_prompt=False) == started + "<|end|>\n"
    assert prompt(continue_final_message=False) == prompt() == started + "<|end|>\n<|start|>assistant\n"


def test_a_model_without_a_template_takes_text_or_one_user_turn(t5):
    user = {"role": "user", "content": "hi"}
    assert t5.prompt({"prompt": "hi"}) == t5.prompt({"messages": [user]}) == "hi<|end|>"
    assert "no chat template" in t5.task({"messages": [user, user]}).request
    with pytest.raises(SetupError, match=r"input\.system"):
        t5.task({"prompt": "hi"}, system="S")


def test_a_template_gets_its_variables_and_the_given_date(llama):
    (llama.folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%d %m %Y') }} {{ mood }} {{ messages[0].content }}"
    )
    assert llama.prompt({"prompt": "hi"}, template_args={"mood": "calm"}) == "29 02 2024 calm hi"


def test_braces_and_dollars_in_a_rows_text_stay_text(llama):
    fields = {"a": "{b} ${oc.env:HOME} {{ 7 * 7 }}", "b": 1.5}
    assert llama.prompt(fields, template="{{{a}}} {b}") == chat("{{b} ${oc.env:HOME} {{ 7 * 7 }}} 1.5")


@pytest.mark.parametrize("template", ["no field", "{a", 'Reply as {"a": 1}', "{}", "{a!r}"])
def test_a_template_that_cannot_be_filled_is_refused(template):
    with pytest.raises(SetupError, match=r"input\.template"):
        InputSettings(template=template).require_a_field()


def test_a_rows_own_keys_override_the_config_and_the_rest_comes_back(llama):
    config = SamplingParams(temperature=0.5, top_k=3, regex="a+")
    fields = {"id": "a", "prompt": "hi", "top_k": 7, "temperature": None, "stop": "x", "choices": ["y"], "tag": 1}
    task = llama.task(fields, sampling=config)
    assert task.request.sampling == SamplingParams(temperature=0.5, top_k=7, stop=["x"], choices=["y"])
    assert (task.row.data, task.request.noise_key) == ({"tag": 1}, "a")
    assert llama.task({"prompt": "hi", "seed": 0}).request.noise_key is None


def test_with_a_column_every_field_but_the_id_is_data(llama):
    task = llama.task({"id": "a", "q": "hi", "n": "many", "stop": "here", "continuation": "x"}, column="q")
    assert (task.request.sampling, task.request.continuation) == (SamplingParams(max_tokens=10), None)
    assert task.row.data == {"q": "hi", "n": "many", "stop": "here", "continuation": "x"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "hi"}, 'it has "text"'),
        ({"prompt": "hi", "messages": []}, 'it has "prompt", "messages"'),
        ({"prompt": 7}, "prompt is 7"),
        ({"messages": "hi"}, "messages must be a list"),
        ({"prompt_token_ids": [1, "2"]}, "list of token ids"),
        ({"prompt": "hi", "continuation": 3}, "continuation is 3"),
        ({"prompt": "hi", "n": 10**9}, "sampling.n"),
        ({"prompt": "hi", "temperature": float("nan")}, "sampling.temperature"),
        ({"prompt": "hi", "json_schema": {"title": "x" * 300_000}}, "256 KiB"),
        ({"prompt": "hi", "response_format": {"type": "xml"}}, "response_format"),
    ],
)
def test_a_bad_row_says_what_is_wrong(llama, fields, cause):
    assert cause in llama.task(fields).request


def test_a_token_that_spans_the_join_is_scored_with_the_continuation(llama):
    request = llama.task({"prompt": "in th", "continuation": "e x"}, chat=False).request
    assert request.prompt + request.continuation == llama.oracle.encode("in the x").ids
    assert (llama.text(request.prompt), llama.text(request.continuation)) == ("in", " the x")


def test_a_prompt_that_would_merge_wholly_into_its_continuation_is_tokenized_apart(llama):
    request = llama.task({"prompt": "th", "continuation": "e"}, chat=False).request
    assert (llama.text(request.prompt), llama.text(request.continuation)) == ("th", "e")


def enclose_texts(model):
    model.oracle.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|start|> $A <|end|>", special_tokens=[("<|start|>", START), ("<|end|>", END)]
    )
    model.oracle.save(str(model.folder / "tokenizer.json"))


@pytest.mark.parametrize("text", ["x", "<|start|>x", "x<|end|>", "<|start|>x<|end|>"])
def test_a_text_that_spells_out_its_start_or_end_token_gets_no_second_one(llama, text):
    enclose_texts(llama)
    completion = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": text}}
    assert llama.prompt({"prompt": text}, chat=False) == llama.prompt(completion) == "<|start|>x<|end|>"
    scored = llama.prompt({"prompt": text, "continuation": "y"}, chat=False)
    assert scored == "<|start|>" + text.removeprefix("<|start|>")


def test_a_scored_prompt_gets_the_tokenizers_start_token_but_not_its_end_token(llama):
    enclose_texts(llama)
    request = llama.task({"prompt": "x", "continuation": "y"}, chat=False).request
    assert (llama.text(request.prompt), llama.text(request.continuation)) == ("<|start|>x", "y")
    assert llama.prompt({"prompt": "x"}) == chat("x")


def test_an_encoders_input_and_its_continuation_are_tokenized_apart(t5):
    request = t5.task({"prompt": "in th", "continuation": "e"}).request
    assert (t5.text(request.prompt), t5.text(request.continuation)) == ("in th<|end|>", "e")


@pytest.mark.parametrize("length", [200, 300_000])
def test_truncation_cuts_the_longest_field_and_leaves_exactly_the_room_for_the_answer(llama, length):
    fields = {"title": "T" * 9, "body": "0123456789" * (length // 10)}
    task = llama.task(fields, context=100, template="<{title}|{body}> Sum up.", overlong="truncate")
    kept = 100 - 10 - len(llama.oracle.encode(chat("<TTTTTTTTT|> Sum up.")).ids)
    assert llama.text(task.request.prompt) == chat(f"<TTTTTTTTT|{fields['body'][:kept]}> Sum up.")
    assert task.truncated
    assert task.row.data == fields


def test_truncation_knows_turns_tokens_continuations_and_encoders(llama, tmp_path):
    keys = {"context": 60, "overlong": "truncate"}
    messages = [{"role": "system", "content": "x" * 99}, {"role": "user", "content": "hi"}]
    prompt = llama.task({"messages": messages}, **keys).request.prompt
    assert (len(prompt), llama.text(prompt).endswith("x<|end|>\n" + chat("hi"))) == (50, True)
    assert llama.task({"prompt_token_ids": list(range(99))}, **keys).request.prompt == list(range(50))
    assert len(llama.task({"prompt": "x" * 99, "continuation": "yyy"}, **keys).request.prompt) == 57
    assert not llama.task({"prompt": "hi"}, **keys).truncated
    assert "sampling.max_tokens" in llama.task({"prompt": "hi", "max_tokens": 55}, **keys).request
    t5 = Model(tiny_checkpoint(tmp_path / "t5", "t5"))
    assert t5.prompt({"prompt": "x" * 99}, **keys) == "x" * 59 + "<|end|>"


def test_megabytes_of_text_are_refused_without_being_tokenized(llama, monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, *rest: lengths.append(len(text)) or encode(self, text))
    assert "input.overlong=truncate" in llama.task({"prompt": json.dumps([0] * 1_000_000)}).request
    assert "continuation is far longer" in llama.task({"prompt": "a", "continuation": "0, " * 1_000_000}).request
    assert "choice is far longer" in llama.task({"prompt_token_ids": [5], "choices": ["a", "0, " * 1_000_000]}).request
    assert 0 < sum(lengths) < 60_000


def test_a_scored_row_with_no_room_is_not_told_to_lower_max_tokens(llama):
    keys = {"context": 60, "overlong": "truncate"}
    assert "shorten the continuation" in llama.task({"prompt": "hi", "continuation": "x" * 60}, **keys).request
    assert "shorten the longest choice" in llama.task({"prompt": "hi", "choices": ["x" * 60]}, **keys).request


@pytest.mark.parametrize(
    ("family", "length", "can_grow"), [("llama", None, False), ("llama", 500, True), ("t5", 512, True)]
)
def test_an_overlong_row_is_told_to_raise_the_context_only_where_that_can_be_done(tmp_path, family, length, can_grow):
    long, jobs = "x" * 600, Jobs(tmp_path, family)
    rows = [{"prompt": long}, {"prompt": "a", "continuation": long}, {"prompt": "a", "choices": ["b", long]}]
    jobs.run(rows, model__max_length=length)
    for result, what in zip(jobs.results(), ("the prompt", "the continuation", "a choice"), strict=True):
        assert re.search(f"{what} .*has 6.. tokens.*shorten", result["error"])
        assert ("model.max_length" in result["error"]) == can_grow


def test_an_end_token_that_only_the_tokenizer_names_ends_answers_and_turns_but_not_plain_choices(jobs):
    tiny_checkpoint(jobs.model, eos_token_id=9)
    rows = [{"prompt": "hi", "choices": ["a"]}, {"prompt_token_ids": [5], "choices": ["a"]}]
    jobs.run([*rows, {"prompt": "hi", "temperature": 1e6, "n": 8, "max_tokens": 400}])
    in_chat, plain, *answers = (result["token_ids"] for result in jobs.results())
    assert (in_chat[-1], plain[-1]) == (END, 9)
    assert {answer[-1] for answer in answers} >= {END, 9}
    assert not any(END in answer[:-1] for answer in answers)

"""Fields from other servers: translated, taken as asking for nothing, named, or refused."""

import json

import pytest

from gemkiln.chat.request.messages import read_turns
from gemkiln.server.protocols.served import routes
from tests.support.serving import events_of, png_url

CHAT = "/v1/chat/completions"
SCHEMA = {"enum": ["red", "blue"]}
HOT = {"mode": "autoregressive", "temperature": 20, "max_tokens": 8}


def ask(http, content="Count from 1 to 9", **fields):
    body = {"messages": [{"role": "user", "content": content}], "seed": 1, **fields}
    return http.post(CHAT, json=body)


def essence(response):
    assert response.is_success, response.text
    whole = response.json()
    return whole["choices"], whole["usage"]["total_tokens"], whole["stats"]["steps"]


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.0, "min_p": 0, "top_k": -1, "max_tokens": -1},
        {"stop": "", "prediction": None, "prompt_cache_retention": "24h", "logit_bias": {}},
        {"stop": [""], "tools": [], "functions": [], "best_of": 1, "skip_special_tokens": True},
        {"stream": False, "stream_options": {"include_usage": True}, "chat_template_kwargs": {}},
        {"structured_outputs": {"json": None, "json_object": False}, "guided_regex": None},
        {"reasoning_effort": "", "response_format": {}},
        {"tool_choice": "", "logit_bias": [], "mode": "", "top_k": -1.0, "n": 1.0},
        {"response_schema": {}, "extra_body": {"seed": 1, "guided_decoding": None}},
        {"thinking": {"type": "disabled"}, "store": False, "response_format": {"type": "text"}},
    ],
)
def test_a_value_that_asks_for_nothing_changes_nothing(http, fields):
    response = ask(http, **fields)
    assert essence(response) == essence(ask(http))
    assert ("Gemkiln-Ignored" in response.headers, response.json()["stats"]["ignored"]) == (
        False,
        [],
    )


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"thinking": True}),
        ({"reasoning": {"effort": "low"}}, {"thinking": True}),
        ({"extra_body": {"thinking": {"type": "enabled"}}}, {"thinking": True}),
        ({"mm_processor_kwargs": {"max_soft_tokens": 140}}, {"image_tokens": 140}),
        ({"max_denoising_steps": 1}, {"max_steps": 1}),
        ({"vllm_xargs": {"max_denoising_steps": 1}}, {"max_steps": 1}),
        ({"structured_outputs": {"json": SCHEMA}}, {"schema": SCHEMA}),
        ({"guided_json": json.dumps(SCHEMA)}, {"schema": SCHEMA}),
        ({"top_p": 0, **HOT}, {"top_k": 1, **HOT}),
        ({"n_predict": 2}, {"max_tokens": 2}),
    ],
)
def test_another_servers_name_is_our_option(http, theirs, ours):
    picture = [{"type": "image_url", "image_url": png_url().rstrip("=")}]
    content = picture if "image_tokens" in ours else "Count from 1 to 9"
    translated = essence(ask(http, content, **theirs))
    assert translated == essence(ask(http, content, **ours)) != essence(ask(http, content))


def test_a_hint_is_named_in_the_header_the_stats_and_once_in_the_log(http, caplog):
    hints = {
        "min_p": 0.1,
        "typical_p": 0.5,
        "tools": [{"type": "web_search"}],
        "a\r\nb: ç": "private",
    }
    hints["chat_template_kwargs"] = {"tone": "private"}
    names = ["typical_p", "a%0D%0Ab%3A%20%C3%A7", "chat_template_kwargs.tone"]
    names += ["tools.web_search", "min_p"]
    whole, streamed = ask(http, **hints), ask(http, stream=True, **hints)
    assert essence(whole) == essence(ask(http))
    assert (
        whole.headers["Gemkiln-Ignored"] == streamed.headers["Gemkiln-Ignored"] == ", ".join(names)
    )
    assert whole.json()["stats"]["ignored"] == events_of(streamed)[-1]["stats"]["ignored"] == names
    assert (caplog.text.count("typical_p"), "private" in caplog.text) == (1, False)
    many = ask(http, **{f"hint{n}{'-' * 500}": 1 for n in range(500)})
    assert len(many.headers["Gemkiln-Ignored"]) < 2500


def test_an_option_of_one_mode_is_honoured_there_and_named_in_the_other(http):
    [seven] = http.post("/tokenize", json={"prompt": "7", "add_special_tokens": False}).json()[
        "tokens"
    ]
    fields = {"logit_bias": {str(seven): 100}, "max_denoising_steps": 1, "max_tokens": 3}
    assert ask(http, **fields).json()["stats"]["ignored"] == ["logit_bias"]
    biased = ask(http, mode="autoregressive", **fields).json()
    assert biased["choices"][0]["message"]["content"] == "777"
    assert biased["stats"]["ignored"] == ["max_denoising_steps"]


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"structured_outputs": {"choice": ["a"]}}, "structured_outputs.choice"),
        ({"structured_outputs": "json"}, "structured_outputs"),
        ({"guided_json": "{"}, "guided_json"),
        ({"structured_outputs": {"json_schema": SCHEMA}}, "structured_outputs.json_schema"),
        ({"guided_decoding": {"json": SCHEMA}}, "guided_decoding"),
        ({"nvext": {"guided_json": SCHEMA}}, "nvext"),
        ({"generation_config": {"responseSchema": SCHEMA}}, "generation_config"),
        ({"text": {"formt": {"type": "json_object"}}}, "text.formt"),
        ({"grammar_string": 'root ::= "a"'}, "grammar_string"),
        ({"extra_body": {"seed": 2}}, "seed"),
        ({"extra_body": {"stop": ["x" * 1000]}}, "stop[0]"),
        ({"messages": [{"role": "user", "content": "?", "images": ["AA"]}]}, "messages[0]"),
        ({"respons_format": {"type": "json_object"}}, "respons_format"),
        ({"response_format": {"type": "regex", "regex": "a"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "response_format"),
        ({"function_call": {"name": "f"}}, "function_call"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"guided_json": SCHEMA, "schema": {"type": "null"}}, "guided_json"),
    ],
)
def test_a_guarantee_is_never_ignored(http, fields, param):
    response = ask(http, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_strict_decides_whether_a_schema_is_refused_first_or_checked_afterwards(http):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}

    def shaped(strict, **fields):
        named = {"name": "a", "strict": strict, "schema": schema | {"uniqueItems": True}}
        return ask(http, response_format={"type": "json_schema", "json_schema": named}, **fields)

    assert shaped(True, stream=True).status_code == 400
    assert events_of(shaped(False, stream=True))[-1]["error"]["code"] == "schema_mismatch"
    assert shaped(False).json()["error"]["code"] == "schema_mismatch"


def test_choice_i_of_n_is_the_reply_for_seed_plus_i(http):
    fields = {"content": "Hello", "mode": "autoregressive", "temperature": 20, "max_tokens": 6}
    whole = ask(http, n=5, **fields).json()
    alone = [ask(http, seed=seed, **fields).json() for seed in range(1, 6)]
    texts = [choice["message"]["content"] for choice in whole["choices"]]
    assert texts == [each["choices"][0]["message"]["content"] for each in alone]
    assert len(set(texts)) == 5
    assert whole["usage"]["prompt_tokens"] == alone[0]["usage"]["prompt_tokens"]
    assert whole["usage"]["completion_tokens"] == sum(
        a["usage"]["completion_tokens"] for a in alone
    )
    streamed = [""] * 5
    for chunk in events_of(ask(http, n=5, stream=True, **fields)):
        [choice] = chunk["choices"]
        streamed[choice["index"]] += choice["delta"].get("content", "")
    assert streamed == texts


def test_a_benchmark_gets_its_length_and_running_usage(http):
    options = {"include_usage": True, "continuous_usage_stats": True}
    response = ask(http, stream=True, stream_options=options, ignore_eos=True, max_tokens=70)
    _, *usages = (chunk["usage"] for chunk in events_of(response))
    counts = [usage["completion_tokens"] for usage in usages]
    assert (counts == sorted(counts), counts[0], counts[-1]) == (True, 32, 70)
    assert len({usage["prompt_tokens"] for usage in usages}) == 1


def test_an_untidy_history_passes_the_wire(http):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"city":'}}
    picture = {"type": "image_url", "image_url": png_url()}
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "tool_calls": [call, call | {"id": "b"}]},
        {"role": "tool", "tool_call_id": "a", "content": None},
        {"role": "tool", "tool_call_id": "lost", "name": "look", "content": [picture]},
        {"role": "assistant", "content": ""},
    ]
    assert http.post(CHAT, json={"messages": messages, "max_tokens": 1}).is_success
    prompt = http.post(
        "/detokenize", json=http.post("/tokenize", json={"messages": messages}).json()
    ).json()["prompt"]
    assert all(text in prompt for text in ("system\nBe brief.", "response:look", "<|image|>"))


def order_of(path, said):
    [route] = (route for route in routes() if route.path == path)
    history = {"input" if path == "/v1/responses" else "messages": [said]}
    return route.order(route.body.read(history))


def turns_of(path, said):
    return read_turns(order_of(path, said).prompts[0], None)


THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": ""}
SUMMARY = {"type": "summary_text", "text": "Hm."}


@pytest.mark.parametrize(
    "path, said",
    [
        (CHAT, {"role": "assistant", "reasoning": "Hm."}),
        (CHAT, {"role": "assistant", "thinking": "Hm."}),
        (CHAT, {"role": "assistant", "content": [THOUGHT]}),
        ("/v1/messages", {"role": "assistant", "content": [THOUGHT]}),
        ("/v1/responses", {"type": "reasoning", "summary": [SUMMARY]}),
        ("/v1/responses", {"type": "reasoning", "content": [SUMMARY | {"type": "reasoning_text"}]}),
    ],
)
def test_a_thought_reaches_the_template_in_any_spelling(path, said):
    [turn] = turns_of(path, said)
    assert turn.details["reasoning_content"] == "Hm."


@pytest.mark.parametrize("value", [0, False, {"a": "é"}, None])
def test_a_result_of_any_json_value_is_shown_as_the_python_api_shows_it(value):
    result = {"role": "tool", "tool_call_id": 7, "content": value}
    due = "".join(read_turns([result], None)[-1].parts)
    for path, said in [
        (CHAT, result),
        ("/v1/responses", {"type": "function_call_output", "output": value}),
        ("/v1/messages", {"role": "user", "content": [{"type": "tool_result", "content": value}]}),
    ]:
        assert "".join(turns_of(path, said)[-1].parts) == due


def test_a_clients_own_notes_in_a_message_may_be_of_any_type():
    notes = {"name": 7, "reasoning": {"seconds": 2}, "is_error": 0}
    [turn] = turns_of(CHAT, {"role": "assistant", "content": "Hi", **notes})
    assert (turn.content, turn.details) == ("Hi", {})


def test_rows_from_a_tool_are_not_taken_for_parts():
    rows = [{"type": "tram"}, 2]
    for path, said in [
        (CHAT, {"role": "tool", "content": rows}),
        ("/v1/responses", {"type": "function_call_output", "output": rows}),
    ]:
        assert turns_of(path, said)[-1].content == json.dumps(rows)


@pytest.mark.parametrize("empty", ["", " ", [], [{"type": "text", "text": ""}]])
def test_an_empty_last_message_is_no_prefill(empty):
    order = order_of("/v1/messages", {"role": "assistant", "content": empty})
    assert "continue_final_message" not in order.options


@pytest.mark.parametrize("url", ["a.png", "/tmp/a.png", "images/cat"])
def test_a_picture_given_by_name_is_not_called_broken(http, url):
    response = ask(http, [{"type": "image_url", "image_url": url}])
    assert "fetches nothing" in response.json()["error"]["message"]


def test_a_wrapper_may_hold_the_protocols_own_fields(http):
    assert len(ask(http, extra_body={"n": 2}).json()["choices"]) == 2


def test_a_hint_about_guidance_is_still_a_hint(http):
    hints = {"guided_decoding_backend": "auto", "json_mode": False, "options": {"num_ctx": 9}}
    assert ask(http, **hints).json()["stats"]["ignored"] == list(hints)


@pytest.mark.parametrize(
    "route, advice",
    [
        ("/v1/embeddings", ""),
        ("/api/chat", ""),
        ("/chat/completions", "End the base URL with /v1."),
        ("/v1/v1/messages", "Take /v1 off"),
    ],
)
def test_a_route_that_we_lack_is_named_beside_those_that_we_serve(http, route, advice):
    response = http.post(route, json={})
    message = response.json()["error"]["message"]
    assert response.status_code == 404
    assert all(words in message for words in (f"POST {route}.", "/v1/responses", advice))

"""Raw completions and the tokenizer's routes, as evaluation harnesses use them."""

import pytest

from tests.support.serving import KEY, events_of, openai_client

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ROUTE = "/v1/completions"
# The starter's replies all open with a thought, if an empty one.
THOUGHT = "<|channel>thought\n<channel|>"
PROMPT = f"<|turn>user\nCount from 1 to 40<turn|>\n<|turn>model\n{THOUGHT}Counting: 1 2"


@pytest.fixture(scope="module")
def complete(starter):
    with openai_client(starter, KEY) as client:
        yield lambda prompt, **fields: client.completions.create(
            model="starter", prompt=prompt, temperature=0, **fields
        )


def tokenize(http, **body):
    return http.post("/tokenize", json=body).json()["tokens"]


def test_text_and_ids_are_continued_alike_for_16_tokens_unless_told(complete, http):
    usual = complete(PROMPT)
    [choice] = usual.choices
    assert (choice.text[:8], choice.finish_reason) == (" 3 4 5 6", "length")
    assert usual.usage.completion_tokens == 16
    assert complete(tokenize(http, prompt=PROMPT)).choices[0].text == choice.text
    assert complete(PROMPT, max_tokens=-1).choices[0].text.endswith(" 39 40")
    assert complete(PROMPT, stop=" 6").choices[0].text == " 3 4 5"


def test_an_echo_scores_each_token_as_its_generation_did(complete, http):
    said = complete(PROMPT, max_tokens=4, logprobs=2).choices[0]
    ids = tokenize(http, prompt=PROMPT + said.text)
    right, wrong = complete(
        [ids, [*ids[:-1], ids[-2]]], max_tokens=1, logprobs=1, echo=True
    ).choices
    scores = right.logprobs.token_logprobs
    assert (len(scores), scores[0], right.logprobs.top_logprobs[0]) == (len(ids) + 1, None, None)
    assert scores[-5:-1] == pytest.approx(said.logprobs.token_logprobs, abs=1e-3)
    for choice, is_greedy in ((right, True), (wrong, False)):
        score, top = choice.logprobs.token_logprobs[-2], choice.logprobs.top_logprobs[-2]
        assert (score == max(top.values())) == is_greedy


def test_offsets_point_at_the_tokens(complete):
    [choice] = complete("Hello é 1 2", max_tokens=0, logprobs=0, echo=True).choices
    start, *rest = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert (choice.text, start) == ("Hello é 1 2", ("<bos>", 0))
    assert all(choice.text.startswith(token, at) for token, at in rest if "\\x" not in token)


@pytest.mark.parametrize("echo", [False, True])
def test_streamed_and_whole_agree_for_several_prompts_and_choices(http, echo):
    body = {"prompt": [PROMPT, "Hello"], "n": 2, "seed": 3, "logprobs": 2, "echo": echo}
    whole = http.post(ROUTE, json=body).json()
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, totals = events_of(http.post(ROUTE, json=body | streaming))
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    for choice in whole["choices"]:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert own[-1]["finish_reason"] == choice["finish_reason"]
        for name, values in choice["logprobs"].items():
            assert [
                v for piece in own if piece["logprobs"] for v in piece["logprobs"][name]
            ] == values
    lengths = [len(tokenize(http, prompt=prompt)) for prompt in body["prompt"]]
    assert totals["usage"]["prompt_tokens"] == whole["usage"]["prompt_tokens"] == sum(lengths)


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"suffix": "."}, "suffix"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": "7" * 5000}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, "n"),
        ({"mode": "diffusion"}, "mode"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ],
)
def test_refusals(http, fields, param):
    response = http.post(ROUTE, json={"prompt": "Hello"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_tokens_make_the_round_trip(http):
    def detokenize(ids):
        return http.post("/detokenize", json={"tokens": ids}).json()["prompt"]

    text, info = "Grüße, 答 <eos>", http.get("/tokenizer_info").json()
    assert detokenize(tokenize(http, prompt=text, add_special_tokens=False)) == text
    assert detokenize(tokenize(http, prompt=text)) == info["bos_token"] + text
    assert len(tokenize(http, prompt=info["eos_token"], add_special_tokens=False)) == 1
    chat = {"messages": [{"role": "user", "content": "Hello"}], "thinking": True}
    ids, reply = tokenize(http, **chat), http.post("/v1/chat/completions", json=chat).json()
    assert (len(ids), "user\nHello" in detokenize(ids)) == (reply["usage"]["prompt_tokens"], True)
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    for method, route in (
        ("POST", "/tokenize"),
        ("POST", "/detokenize"),
        ("GET", "/tokenizer_info"),
    ):
        assert http.request(method, route, headers={"Authorization": ""}).status_code == 401

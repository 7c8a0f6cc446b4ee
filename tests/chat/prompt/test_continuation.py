import pytest

from gemkiln import Appliance, RequestError
from tests.support.scripted import saying

ASKED = [{"role": "user", "content": "Count from 1 to 60"}]
GO_ON = {"continue_final_message": True}


def begun(text, thought=""):
    return [*ASKED, {"role": "assistant", "content": text, "reasoning_content": thought}]


@pytest.mark.parametrize("mode", ["diffusion", "autoregressive"])
@pytest.mark.parametrize("thinking, cut", [(False, 32), (True, 6), (True, 32)])
def test_a_reply_that_was_cut_goes_on_to_what_it_would_have_been(mode, thinking, cut):
    options = {"mode": mode, "thinking": thinking, "temperature": 0, "seed": 1}
    with Appliance("starter") as appliance:
        whole = appliance.chat(ASKED, **options)
        first = appliance.chat(ASKED, max_tokens=cut, **options)
        rest = appliance.chat(begun(first.text, first.thinking), **options, **GO_ON)
    assert rest.prompt_ids == first.prompt_ids + first.token_ids
    assert (first.text + rest.text, first.thinking + rest.thinking) == (whole.text, whole.thinking)


def test_the_text_is_neither_trimmed_nor_obeyed_and_may_be_complete(bundles):
    with saying(bundles(), "") as appliance:
        reply = appliance.chat(begun(" a<turn|> \n"), **GO_ON)
        pieces = appliance.spell(reply.prompt_ids)
    assert "".join(pieces).endswith("model\n<|channel>thought\n<channel|> a<turn|> \n")
    assert pieces.count("<turn|>") == 1
    assert (reply.text, reply.stats.retries) == ("", 0)


def test_there_must_be_a_reply_and_no_grammar(bundles):
    with saying(bundles(), "") as appliance:
        with pytest.raises(RequestError, match="last message from the assistant"):
            appliance.chat(ASKED, **GO_ON)
        with pytest.raises(RequestError, match="holds for a whole reply"):
            appliance.chat(begun("{"), schema={"type": "object"}, **GO_ON)

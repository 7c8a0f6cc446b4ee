from html.parser import HTMLParser

import pytest

from gemkiln_ui.history.records import StoredStep
from gemkiln_ui.rendering.canvas import as_written, in_full
from gemkiln_ui.rendering.markdown import markdown


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(str(markdown(text)))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "text, tag",
    [
        ("| a |\n|---|\n| b |", "td"),
        ("| a |\n|---|\n| b<br>c |", "br"),
        ("```python\nreturn 1", "span"),
        ("```no-such-language\n<b>\n```", "pre"),
        ("So $x^2$.", "msup"),
        ("$$\n\\frac{a}{b}\n$$", "mfrac"),
        ("Then\n$$ \\sqrt{2} $$", "msqrt"),
        (r"So \(a_1\).", "msub"),
        ("\\[\na^2\n\\]", "msup"),
        ("Text:\n$$\nx = a\n- b^2\n$$", "msup"),
        ("\\[\nx = a\n+ b^2\n\\]", "msup"),
        ("See https://example.org/a.", "a"),
    ],
)
def test_code_tables_maths_and_links_are_rendered(text, tag):
    assert tag in Parsed(text).tags


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5, or $6 with tax.",
        "Use $HOME/$USER here.",
        "A Vec<String> and a <div> tag, in main.py.",
        "<script>document.title = 1</script>",
        '<img src="a.png" onerror="f()">',
        "[a](javascript:f()) ![b](/page/view) [c](data:text/html,d)",
    ],
)
def test_prices_tags_and_odd_addresses_stay_text(text):
    parsed = Parsed(text)
    assert (parsed.tags, parsed.text.strip()) == ({"p"}, text)


@pytest.mark.parametrize(
    "text",
    [
        "![a](http://localhost/a.png)",
        '![<img src=x>](http://localhost/a"onerror="f)',
        r"$\text{<img src=x>}$ $\unknown{<img src=x>}$ $\operatorname{<img>}$",
        '```"><img\n<img src=x>\n```',
        '$$a$$ ("><img>)',
    ],
)
def test_nothing_in_a_reply_loads_or_runs(text):
    parsed = Parsed(text)
    assert "img" not in parsed.tags
    assert not [name for name, _ in parsed.attributes if name == "src" or name.startswith("on")]


def test_the_live_canvas_hides_markers_and_the_inspector_shows_them():
    pieces = [
        "<|channel>",
        "thought",
        "\n",
        "Hm",
        "<channel|>",
        "a",
        "<turn|>",
        "b",
        "<turn|>",
        "c",
    ]
    pieces += ["<pad>"] * 5
    accepted = [n not in (5, 6, 7) for n in range(len(pieces))]
    entropy = [{5: 3.0, 7: 0.1}.get(n, 0) for n in range(len(pieces))]
    fields = {"canvas_index": 0, "step": 1, "retry": False, "temperature": 1}
    step = StoredStep(**fields, pieces=pieces, entropy=entropy, accepted=accepted)
    thought, unsure, surer = as_written(step)
    assert (thought.text, thought.in_thought, unsure.text, unsure.in_thought) == ("Hm", 1, "a", 0)
    assert unsure.shade > surer.shade > thought.shade == 0
    assert [(p.text, p.repeats) for p in in_full(step)[-2:]] == [("c", 1), ("<pad>", 5)]

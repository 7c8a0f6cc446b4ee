import re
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
        (r"3$\times$3", "mo"),
        ("About 10$^3$ of H$_2$O", "msup"),
        ("So $2x$ 3 times, for $5.", "mn"),
        ("See https://example.org/a.", "a"),
    ],
)
def test_code_tables_maths_and_links_are_rendered(text, tag):
    assert tag in Parsed(text).tags


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5, or $6 with tax.",
        "It costs $5, or US$ 7.",
        "From $5-$10, in US$/CA$.",
        "It is 5$/day or 50$/year.",
        "It is $5 (US$ 7), or R$ 30.",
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


@pytest.mark.parametrize(
    "row, cells",
    [
        ("| $P(A|B)$ | last |", ["P(A|B)", "last"]),
        ("| `a || b` | last |", ["a || b", "last"]),
        ("first | ``a | `b` ``", ["first", "a | `b` "]),
        (r"| \(|x|\) | `a \| b` |", ["|x|", "a | b"]),
        (r"| $\|x\|$ | last |", ["‖x‖", "last"]),
        ("|$5|$6|", ["$5", "$6"]),
        ("| ` | ` |", ["`", "`"]),
        ("| first | yes | no |", ["first", "yes | no"]),
    ],
)
def test_a_row_with_pipes_in_its_cells_stays_whole(row, cells):
    html = markdown(f"| `x|y` | b |\n|---|:-:|\n{row}\n\n```\n|-|\n| `a|b` |\n```")
    found = [re.sub("<.*?>", "", cell) for cell in re.findall("<t[hd]\\b.*?>(.*?)</t[hd]>", html)]
    assert found == ["x|y", "b", *cells]
    assert "|-|\n| `a|b` |" in html

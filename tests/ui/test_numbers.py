import pytest

from gemkiln import RequestError
from gemkiln.options import LONGEST_CANVAS
from gemkiln_ui.chat.numbers import typed_value


@pytest.mark.parametrize(
    "name, text, words",
    [
        ("top_p", "7", "Top p is '7'. Type a number that is above 0 and at most 1, or leave"),
        ("max_steps", "2.5", "Most steps is '2.5'. Type a whole number that is at least 1, or"),
        ("canvas_length", "0", f"at least 1 and at most {LONGEST_CANVAS:,}"),
        ("temperature", "nan", "Temperature is 'nan'"),
    ],
)
def test_a_refused_number_names_its_control_and_the_declared_limits(name, text, words):
    with pytest.raises(RequestError) as refusal:
        typed_value(name, text)
    assert words in str(refusal.value)


def test_numbers_are_read_as_typed():
    assert [typed_value("top_p", " .5 "), typed_value("seed", "-7")] == [0.5, -7]

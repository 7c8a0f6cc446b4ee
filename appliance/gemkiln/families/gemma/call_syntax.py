"""The terminals of a call's arguments, in llguidance's Lark.

Gemma's own spelling has bare keys, strings between quote tokens with nothing escaped, and no
blanks. JSON's spelling of keys and strings, its blanks and a last comma mean only one thing too,
so they are part of the syntax, and a canvas that has them is kept.
"""

import re

# Bounded, or a model that is kept from what it wants to write could write blanks for ever.
BLANK = r"/(?: |\n[ \t]{0,32})?/"
_KEY_WORD = r"[^\x00-\x20{}\[\],:\x22'=]+"
BARE_KEY = re.compile(f"{_KEY_WORD}(?: {_KEY_WORD})*")
# Without escapes, so that each key has one spelling and cannot pass for another.
JSON_KEY = r"[^\x00-\x1f\x22\\]+"
_HEX = "[0-9a-fA-F]"
# A surrogate without its pair is no text.
_CODE = f"(?:[0-9a-cA-Ce-fE-F]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\\\u[dD][c-fC-F]){_HEX}{{2}}"
JSON_STRING = rf"\x22(?:[^\x00-\x1f\x22\\]|\\[\x22\\\/bfnrt]|\\u{_CODE})*\x22"
# Short enough to stay finite as a float.
INTEGER = r"-?(?:0|[1-9][0-9]{0,30})"
NUMBER = INTEGER + r"(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,2})?"

TERMINALS = (
    f"BLANK: {BLANK}",
    'OBJECT_OPEN: "{" BLANK',
    'OBJECT_CLOSE: BLANK "}"',
    'ARRAY_OPEN: "[" BLANK',
    'ARRAY_CLOSE: BLANK "]"',
    'COMMA: BLANK "," BLANK',
    'COLON: BLANK ":" BLANK',
    f"JSON_STRING: /{JSON_STRING}/",
)

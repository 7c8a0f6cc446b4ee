"""Tells a formula between two dollar signs from prices and shell variables."""

import re

# As in Pandoc, no space stands just inside either sign.
BETWEEN_SIGNS = re.compile(r"\$(?![\s$])((?:\\.|[^\\$`]){1,2000})(?<!\s)\$", re.DOTALL)
SHELL_VARIABLES = re.compile(r"\$\{?[A-Z_]{2,}[^$]{0,200}\$\{?[A-Za-z_]")
COMMAND = re.compile(r"\\[A-Za-z]")
CURRENCY = re.compile(r"(?<![A-Za-z0-9])(US|U\.S\.|AU|CA|Can|NZ|HK|SG|NT|MX|Mex|RD|AR|CL|COL)\Z")
# What may touch a digit outside, as in 10$^3$, 2$x$ or 3$<$4.
BESIDE_DIGITS = re.compile(r"[\^_].+|[A-Za-z+=<>*]")
WORD, OPERATOR = re.compile(r"\s[^\W\d_]{2,}\s"), re.compile(r"[=^+<>]")


def formula_at(text: str, at: int, end: int) -> re.Match[str] | None:
    """The formula that the sign at `at` opens, if it opens one. Its LaTeX is group 1."""
    found = BETWEEN_SIGNS.match(text, at, end)
    if not found or SHELL_VARIABLES.match(text, at, end):
        return None
    before, latex, after = text[max(0, at - 5) : at], found[1], text[found.end() : found.end() + 1]
    if COMMAND.search(latex):
        return found
    if before[-1:].isdigit() or after.isdigit():
        return found if BESIDE_DIGITS.fullmatch(latex) else None
    is_prose = WORD.search(latex) and not OPERATOR.search(latex)
    is_price = latex[0].isdigit() and (is_prose or CURRENCY.search(latex))
    return None if is_price or CURRENCY.search(before) else found

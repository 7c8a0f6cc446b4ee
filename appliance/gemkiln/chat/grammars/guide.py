"""Follows one reply through its grammar."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from gemkiln.bundle.contract import mask_words
from gemkiln.bundle.model import Model
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.grammars.leftovers import Leftovers
from gemkiln.errors import RequestError
from gemkiln.families.chat_format import CallRules

# A verbose error would quote the reply.
LIMITS = LLParserLimits(verbose_errors=False)
COMPILER_STACK = 256 << 20
REMEMBERED_TOOL_SETS = 4
# Held while the stack size for new threads is changed, since that is a setting of the process.
_STARTING = threading.Lock()


class Guide:
    def __init__(self, matcher: LLMatcher, model: Model) -> None:
        self._matcher = matcher
        self.leftovers = Leftovers()
        # Whether any token may come next.
        self.is_free = False
        self._end_tokens = model.tokens.end
        self._words = mask_words(model.text.vocabulary)  # llguidance's masks may be a word longer

    def take(self, tokens: Sequence[int]) -> list[int]:
        """Moves past the longest valid beginning of `tokens`, and returns it."""
        said = list(takewhile(lambda token: token not in self._end_tokens, tokens))
        count = self._matcher.try_consume_tokens(said)
        _require_sound(self._matcher)
        ends = count == len(said) and self._matcher.is_accepting()
        return list(tokens if ends else tokens[:count])

    def masks(self, drafts: Sequence[int]) -> NDArray[np.int32]:
        """A bit for each token that may come next, and the same after each draft that may."""
        matcher, masks = self._matcher, [_mask(self._matcher)]
        for draft in drafts:
            if draft in self._end_tokens or not masks[-1][draft // 32] >> draft % 32 & 1:
                break
            matcher = matcher.deep_copy() if matcher is self._matcher else matcher
            matcher.consume_token(draft)
            masks.append(np.frombuffer(matcher.compute_bitmask(), np.int32))
            if matcher.is_error():  # only the draft failed, so the reply goes on without it
                masks.pop()
                break
        return np.stack(masks)[:, : self._words]

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return [] if self.is_free else self._matcher.compute_ff_tokens()

    def restart(self) -> None:
        self._matcher.reset()


class Guides:
    """Makes guides for one model. Indexing its vocabulary takes seconds, so it waits for a need."""

    def __init__(self, vocabulary: Vocabulary, model: Model) -> None:
        self._vocabulary = vocabulary
        self.model = model
        self._tokenizer: LLTokenizer | None = None
        self._indexing, self._remembering = threading.Lock(), threading.Lock()
        self._tool_sets: LRUCache[str, tuple[CallRules, LLMatcher]] = LRUCache(REMEMBERED_TOOL_SETS)

    def for_tools(
        self, key: str, compile_tools: Callable[[], tuple[CallRules, LLMatcher]]
    ) -> tuple[CallRules, LLMatcher]:
        """An agent sends the same tools at every turn. The matcher is shared, so use a copy."""
        with self._remembering:
            found = self._tool_sets.get(key)
        if found is None:
            found = compile_tools()
            with self._remembering:
                self._tool_sets[key] = found
        return found

    def start(self, grammar: str) -> Guide:
        return Guide(self.matcher(grammar), self.model)

    def matcher(self, grammar: str) -> LLMatcher:
        _mask(matcher := self._compiled(grammar))
        return matcher

    def fault_in(self, grammar: str) -> str | None:
        matcher = self._compiled(grammar)
        if not matcher.is_error():
            return None
        return re.sub(r"^(?:at )?(\d+)\((\d+)\):", r"at line \1, column \2,", _reason(matcher))

    def _compiled(self, grammar: str) -> LLMatcher:
        with self._indexing:
            if self._tokenizer is None:
                tokens = TokenizerWrapper(_Tokens(self._vocabulary, self.model))
                self._tokenizer = LLTokenizer(tokens, eos_token=list(self.model.tokens.end))
        with _STARTING:
            # A caller's own stack may be small, and the compiler recurses deeply.
            usual = threading.stack_size(COMPILER_STACK)
            try:
                compiler = ThreadPoolExecutor(1)
                compiling = compiler.submit(
                    LLMatcher, self._tokenizer, grammar, log_level=0, limits=LIMITS
                )
            finally:
                threading.stack_size(usual)
        compiler.shutdown(wait=False)
        return compiling.result()


class _Tokens:
    """The vocabulary as llguidance reads it, with the very bytes that a reply is made of."""

    def __init__(self, vocabulary: Vocabulary, model: Model) -> None:
        spelled = list(map(vocabulary.token_bytes, range(model.text.vocabulary)))
        silent = {token for token, text in enumerate(spelled) if not text} | set(model.tokens.end)
        self.tokens = [b"<%d>" % n if n in silent else text for n, text in enumerate(spelled)]
        self.special_token_ids = sorted(silent)
        self.eos_token_id, self.bos_token_id = model.tokens.end[0], None
        self._vocabulary = vocabulary

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.encode_text(text)


def _mask(matcher: LLMatcher) -> NDArray[np.int32]:
    mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
    _require_sound(matcher)
    return mask


def _require_sound(matcher: LLMatcher) -> None:
    """A failed matcher allows the end token, which would pass off a broken value as whole."""
    if matcher.is_error():
        reason = _reason(matcher)
        raise RequestError(f"The schema cannot be guaranteed: {reason}. Mend or simplify it.")


def _reason(matcher: LLMatcher) -> str:
    reason = re.split(r"\n(?: *\d+ \||<state>)", matcher.get_error())[0]  # then comes our grammar
    reason = " ".join(reason.rpartition("JSON schema: ")[2].split())[:200]
    if reason.startswith("oneOf"):
        return "it has oneOf with parts that may overlap; anyOf can be used"
    if reason.startswith("NoExtension"):
        return "no value can fit it"
    return reason

"""Checks a finished reply against the schemas that its grammar enforced only in part."""

import json
import logging
from collections.abc import Mapping, Sequence

from gemkiln.errors import RequestError
from gemkiln.families.chat_format import Call
from gemkiln.schemas.values import Json


class Leftovers:
    def __init__(
        self, answer: Json | None = None, parameters: Mapping[str, Json] | None = None
    ) -> None:
        self.answer, self._parameters = answer, parameters or {}
        if answer is not None or parameters:
            from gemkiln.schemas.check import misfit  # slow, and most requests need no check

            self._misfit = misfit

    def require_fit(self, text: str) -> None:
        """An answer that ends well is promised to be valid, so one that is not is an error."""
        if self.answer is None:
            return
        try:
            reason = self._misfit(json.loads(text), self.answer)
        except (ValueError, RecursionError):
            reason = "its value is too large to check"
        if reason:
            raise RequestError(
                f"The answer does not fit the schema: {reason}. That part of the schema can only "
                "be checked afterwards. Ask again, or leave that part out.",
                code="schema_mismatch",
                param="schema",
            )

    def misfits(self, calls: Sequence[Call]) -> list[str]:
        """A call that does not fit is still returned, since the tool can tell the model why."""
        found = []
        for call in (call for call in calls if call.name in self._parameters):
            if reason := self._misfit(call.arguments, self._parameters[call.name]):
                fault = f"The call of {call.name} does not fit its parameters"
                logging.getLogger("gemkiln").warning("%s. See stats.misfits.", fault)
                found.append(f"{fault}: {reason}.")
        return found

"""Puts a failure of the hub's client into one line, with the hub's own reason and a remedy."""

import textwrap

from huggingface_hub import errors

# The statuses that the hub's client waits out.
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
LONGEST_REASON = 300
ON_A_DISK = "bring the checkpoint on a disk and name its folder"


def explain(error: Exception) -> str:
    if not isinstance(error, errors.HfHubHTTPError):
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            return explain(error.__cause__)
        return f"{first_line(error.__cause__ or error)}. Try again, or {ON_A_DISK}."
    fault, remedy = _refusal(error)
    reason = textwrap.shorten(error.server_message or "", LONGEST_REASON).rstrip(".")
    return f'{fault}. The hub says: "{reason}". {remedy}.' if reason else f"{fault}. {remedy}."


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _refusal(error: errors.HfHubHTTPError) -> tuple[str, str]:
    status = error.response.status_code
    answered = f"the hub answered {status}"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated", "Accept its terms on huggingface.co and set HF_TOKEN"
    if status == 402 or isinstance(error, errors.EgressLimitError):
        return answered, f"Check the plan and limits of your account, or {ON_A_DISK}"
    if status in (401, 403):
        remedy = "Check the name, and set HF_TOKEN to a valid token that may read it"
        return f"the hub refused access ({status})", remedy
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no folder or public model has that name", "Check it, or set HF_TOKEN"
    if status == 429:
        return answered, "Set HF_TOKEN for a higher rate limit, or wait, and run this again"
    if status in PASSING_STATUSES:
        return answered, "Wait, and run this again to resume"
    return answered, f"Try again, or {ON_A_DISK}"

"""What a long conversation costs on the page, beside a short one, in Chromium.

python -m benchmarks.page_speed [--turns 200] [--context 131072]

The model is the starter's tokenizer and template with no network behind them, so every time is
the page's own. Each figure is a median, but for the first opening, which finds nothing cached.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from playwright.sync_api import CDPSession, Page

from gemkiln.bundle.manifest import TOKENIZER_FILE
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.store.opening import open_bundle
from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import Message
from gemkiln_ui.history.store import ConversationStore
from tests.support.browser import chromium
from tests.support.scripted import Scripted, certain
from tests.support.serving import running

Figures = dict[str, float]

WORDS = "the kiln holds each glaze until its colour runs and a potter counts every hour of heat"
TYPED, REPEATS = "What did we say about the glaze?", 21
# Resolves with the milliseconds from the click until the conversation has been painted.
OPEN = """async (id) => {
  const start = performance.now();
  document.querySelector(`[data-conversation="${id}"] a`).click();
  while (location.hash !== `#${id}`) await new Promise(requestAnimationFrame);
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""
REPLIED = """(last) => [...document.querySelectorAll(".reply:not(.live)")].some(
  (reply) => reply.dataset.message > last)"""


def stored_conversation(home: Path, turns: int) -> str:
    """Each reply has about 2,500 characters, with a list, code, a table and a formula."""
    random = Random(turns)

    def prose(words: int) -> str:
        return " ".join(random.choices(WORDS.split(), k=words)).capitalize() + "."

    def reply() -> str:
        code = "\n".join(f"heat_{n} = fire({random.random():.3f}, 'slow')" for n in range(10))
        rows = "\n".join(f"| {prose(2)} | {random.randrange(1300)} |" for _ in range(5))
        blocks = [f"## {prose(4)}", prose(130), "\n".join(f"- {prose(15)}" for _ in range(5))]
        blocks += [f"```python\n{code}\n```", f"| Glaze | Heat |\n|---|---|\n{rows}"]
        return "\n\n".join([*blocks, f"{prose(130)} So $T = \\sqrt{{{random.randrange(99)}}}$."])

    messages = []
    for _ in range(turns):
        messages += [Message(role="user", text=prose(60)), Message(role="assistant", text=reply())]
    with closing(Database(home)) as database, closing(ConversationStore(database)) as store:
        return store.add(messages, {}).conversation


def instant_model(context: int) -> Any:
    bundle = open_bundle("starter")
    said = Vocabulary(bundle.folder / TOKENIZER_FILE).encode_text("It runs.")
    said += [min(bundle.model.tokens.end)] * 1024
    return Scripted("starter", lambda canvas: certain(said[: len(canvas.ids)]), context=context)


def server_milliseconds(page: Page, act: Callable[[], object]) -> float:
    """This process's CPU time up to the meter's last answer, less what it spends when idle.

    Gradio's queue polls all the time, which would make any two conversations look alike.
    """

    def spent(work: Callable[[], object]) -> tuple[float, float]:
        cpu, clock = time.process_time(), time.perf_counter()
        work()
        page.wait_for_timeout(500)
        return time.process_time() - cpu, time.perf_counter() - clock

    (cpu, seconds), (idle_cpu, idle_seconds) = spent(act), spent(lambda: None)
    return 1000 * (cpu - idle_cpu * seconds / idle_seconds)


def open_conversation(page: Page, conversation: str) -> Figures:
    figures: Figures = {}

    def open_and_count() -> None:
        with page.expect_response("**/page/composer", timeout=120_000):
            figures["Opening, until painted"] = page.evaluate(OPEN, conversation)

    counting = server_milliseconds(page, open_and_count)
    return figures | {"Opening, in the server, with its first count of tokens": counting}


def take_a_turn(page: Page, conversation: str, tools: CDPSession) -> Figures:
    def browser_seconds() -> float:
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return float(next(one["value"] for one in metrics if one["name"] == "TaskDuration"))

    def reply() -> None:
        last = int(page.locator(".reply").last.get_attribute("data-message") or 0)
        page.keyboard.press("Enter")
        page.wait_for_function(REPLIED, arg=last)

    open_conversation(page, conversation)
    before = browser_seconds()
    page.keyboard.type(TYPED, delay=20)
    return {
        "A key, in the browser": 1000 * (browser_seconds() - before) / len(TYPED),
        "A pause in typing, in the server": server_milliseconds(page, lambda: None),
        "A short reply, in the server": server_milliseconds(page, reply),
    }


def measure(page: Page, conversations: Sequence[str]) -> list[Figures]:
    """The conversations take turns, so that a machine's changing speed affects all alike."""
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")
    openings = [open_conversation(page, each) for each in conversations]
    rounds = [[take_a_turn(page, each, tools) for each in conversations] for _ in range(REPEATS)]
    return [
        opening | {name: median(turn[name] for turn in turns) for name in turns[0]}
        for opening, *turns in zip(openings, *rounds, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--context", type=int, default=131_072)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, chromium() as browser:
        os.environ["GEMKILN_HOME"] = home
        conversations = [stored_conversation(Path(home), turns) for turns in (2, given.turns)]
        with running(instant_model(given.context), with_page=True) as address:
            page = browser.new_page()
            page.goto(address)
            page.wait_for_selector("#talk[data-ready]")
            page.wait_for_timeout(1000)
            short, long = measure(page, conversations)
            page.close()
    print(f"| Milliseconds | 2 turns | {given.turns} turns | Ratio |\n|---|---|---|---|")
    for name, few in short.items():
        print(f"| {name} | {few:,.1f} | {long[name]:,.1f} | {long[name] / few:.1f} |")


if __name__ == "__main__":
    main()

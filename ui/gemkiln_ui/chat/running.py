"""A reply in the making. It belongs to the server, and its own thread stores it as it comes."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from gemkiln import (
    Appliance,
    ClosedError,
    Delta,
    GemkilnError,
    Progress,
    Reply,
    Step,
    Stream,
    Wait,
    WaitEstimator,
)
from gemkiln.events import Event
from gemkiln_ui.chat.figures import whole_figures
from gemkiln_ui.chat.settings import Settings
from gemkiln_ui.chat.wording import in_page_words
from gemkiln_ui.history.records import Call, Message, StoredStep
from gemkiln_ui.history.store import ConversationStore

ENTROPY_DIGITS = 4
# More than a fast model makes in the seconds for which a tab may lag behind it.
RECENT_STEPS = 512


@dataclass(frozen=True)
class Frame:
    """A reply as it stood at one time. All that a frame shows has been stored."""

    message: Message
    step: StoredStep | None = None
    progress: Progress | None = None
    wait: Wait | None = None
    number: int = 0
    time: float = 0


@dataclass(frozen=True)
class Work:
    """A request that the model has accepted."""

    appliance: Appliance
    events: Stream
    estimator: WaitEstimator
    dropped_turns: int
    settings: Settings


class RunningReply:
    """Any thread may read `frame`, which is the newest, and `recent_steps`."""

    def __init__(
        self,
        message: Message,
        work: Work,
        store: ConversationStore,
        on_end: Callable[["RunningReply"], None],
    ) -> None:
        last = store.steps.last(message.id)
        # A continued reply shows its old draft until there is a new one, of the same canvas.
        self.first_frame = self.frame = Frame(message, last if message.has_draft else None)
        self._first_canvas = last.canvas_index + (not message.has_draft) if last else 0
        self.recent_steps: deque[Frame] = deque(maxlen=RECENT_STEPS)
        self.ended = threading.Event()
        self.work, self._store, self._on_end = work, store, on_end
        self._before, self._started = message, time.monotonic()

    @property
    def message(self) -> Message:
        return self.frame.message

    def start(self) -> None:
        threading.Thread(target=self._run, name="gemkiln-reply", daemon=True).start()

    def stop(self) -> None:
        self.work.events.close()

    def _run(self) -> None:
        ending = {"state": "stopped"}
        try:
            for event in self.work.events:
                self._take(event)
        except ClosedError:
            pass  # the model was changed, or the server is stopping: neither is a failure
        except GemkilnError as error:
            ending = {"state": "failed", "error": in_page_words(error)}
        finally:
            self.stop()
            if self.message.state == "running":
                self.frame = replace(self.frame, message=self.message.model_copy(update=ending))
                with suppress(GemkilnError):  # stored as running, it shows as interrupted
                    self._store.save(self.message)
            self._on_end(self)
            self.ended.set()

    def _take(self, event: Event) -> None:
        now = time.monotonic()
        with self._store.database.writing():
            frame = self._frame_after(event)
            spent = event.stats.seconds if isinstance(event, Reply) else now - self._started
            seconds = self._before.seconds + spent
            message = frame.message.model_copy(
                update={"has_draft": frame.step is not None, "seconds": seconds}
            )
            self._store.save(message)
        wait = self.work.estimator.update(event)
        frame = replace(frame, message=message, wait=wait, number=self.frame.number + 1, time=now)
        if isinstance(event, Step):
            self.recent_steps.append(frame)
        self.frame = frame

    def _frame_after(self, event: Event) -> Frame:
        message = self.message
        match event:
            case Progress():
                return Frame(message, self.frame.step, event)
            case Step():
                self._store.steps.add(message.id, step := self._spelled(event))
                return Frame(message, step)
            case Delta():
                changes = {
                    "text": message.text + event.text,
                    "thinking": message.thinking + event.thinking,
                    "tokens": self._before.tokens + event.returned_tokens,
                }
                return Frame(message.model_copy(update=changes))
            case Reply():
                return Frame(self._finished(event))

    def _finished(self, reply: Reply) -> Message:
        stats = whole_figures(self._before, reply.stats, self._store.steps.count(self.message.id))
        stats["dropped_messages"] += self.work.dropped_turns
        changes = {
            "calls": [Call(id=call["id"], **call["function"]) for call in reply.tool_calls],
            "state": "length" if reply.finish_reason == "length" else "done",
            "stats": stats,
            "tokens": stats["returned_tokens"],
        }
        return self.message.model_copy(update=changes)

    def _spelled(self, step: Step) -> StoredStep:
        return StoredStep(
            canvas_index=self._first_canvas + step.canvas_index,
            step=step.step,
            retry=step.retry,
            temperature=step.temperature,
            pieces=self.work.appliance.spell(step.draft),
            entropy=[round(max(nats, 0), ENTROPY_DIGITS) for nats in step.entropy],
            accepted=step.accepted,
        )

"""A reply in the making, which a thread of its own stores as it comes."""

import threading
from collections.abc import Callable
from contextlib import suppress

from gemkiln import Appliance, ClosedError, Delta, GemkilnError, Progress, Reply, Step, Stream
from gemkiln.events import Event
from gemkiln_ui.history.records import Call, Message, StoredStep
from gemkiln_ui.history.store import ConversationStore

ENTROPY_DIGITS = 4


class RunningReply:
    """Any thread may read it. `version` rises with each change, and text is stored first."""

    def __init__(
        self,
        message: Message,
        events: Stream,
        appliance: Appliance,
        store: ConversationStore,
        on_end: Callable[["RunningReply"], None],
    ) -> None:
        self.message = message
        self.progress: Progress | None = None
        self.step: StoredStep | None = None
        self.version = 0
        self.ended = threading.Event()
        self._events, self._spell, self._store = events, appliance.spell, store
        self._on_end = on_end

    def start(self) -> None:
        threading.Thread(target=self._run, name="gemkiln-reply", daemon=True).start()

    def stop(self) -> None:
        self._events.close()

    def _run(self) -> None:
        ending = {"state": "stopped"}
        try:
            for event in self._events:
                self._take(event)
                self.version += 1
        except ClosedError:
            pass  # the model was changed, or the server is stopping: neither is a failure
        except GemkilnError as error:
            ending = {"state": "failed", "error": str(error)}
        finally:
            self.stop()
            if self.message.state == "running":
                self.message = self.message.model_copy(update=ending)
                with suppress(GemkilnError):  # stored as running, it shows as interrupted
                    self._store.save(self.message)
            self._on_end(self)
            self.ended.set()

    def _take(self, event: Event) -> None:
        message = self.message
        match event:
            case Progress():
                self.progress = event
            case Step():
                self.progress, self.step = None, stored(event, self._spell(event.draft))
                self._store.add_step(message.id, self.step)
            case Delta():
                self.progress = self.step = None
                text, thinking = message.text + event.text, message.thinking + event.thinking
                self._change(text=text, thinking=thinking)
            case Reply():
                calls = [Call(id=call["id"], **call["function"]) for call in event.tool_calls]
                state = "length" if event.finish_reason == "length" else "done"
                self._change(calls=calls, state=state, stats=event.stats.as_json())

    def _change(self, **fields: object) -> None:
        changed = self.message.model_copy(update=fields)
        self._store.save(changed)
        self.message = changed


def stored(step: Step, pieces: list[str]) -> StoredStep:
    return StoredStep(
        canvas_index=step.canvas_index,
        step=step.step,
        retry=step.retry,
        temperature=step.temperature,
        pieces=pieces,
        entropy=[round(max(nats, 0), ENTROPY_DIGITS) for nats in step.entropy],
        accepted=step.accepted,
    )

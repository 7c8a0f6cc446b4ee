"""What a person can do to a conversation. A refused action changes nothing."""

import threading
from collections.abc import Callable
from dataclasses import replace

from pydantic import BaseModel

from gemkiln import RequestError, WaitEstimator
from gemkiln.api.holder import ModelHolder
from gemkiln_ui.chat.files import Files
from gemkiln_ui.chat.presence import Presence
from gemkiln_ui.chat.prompts import Prompts, Thread
from gemkiln_ui.chat.running import RunningReply, Work
from gemkiln_ui.chat.settings import Settings
from gemkiln_ui.history.records import Conversation, GoneError, Json, Message, StoredFile
from gemkiln_ui.history.store import ConversationStore

OUT_OF_DATE = "This tab is out of date. Reload it."
ENDING_SECONDS = 5


class UnsentMessage(BaseModel):
    """A message that is being written. An edit has the parent of the message that it replaces."""

    conversation: str = ""
    parent: int | None = None
    text: str = ""
    files: list[StoredFile] = []
    settings: Settings = Settings()


class Chat:
    def __init__(self, holder: ModelHolder, store: ConversationStore) -> None:
        self.holder, self.store = holder, store
        self.files = Files(holder, store.uploads)
        self.prompts = Prompts(store, self.files)
        # By conversation, each of which has one reply at a time.
        self.running: dict[str, RunningReply] = {}
        self.presence = Presence(self._stop_all)
        self._starting = threading.Lock()

    def thread_with(self, unsent: UnsentMessage) -> Thread:
        conversation, earlier = None, []
        if unsent.conversation:
            conversation = self.store.conversation(unsent.conversation)
            if unsent.parent is not None and unsent.parent not in conversation.nodes:
                raise GoneError(OUT_OF_DATE)
            earlier = conversation.exchanges(unsent.parent)
        asked = Message(
            conversation=unsent.conversation,
            parent=earlier[-1][-1] if earlier else None,
            role="user",
            text=unsent.text,
            files=[*map(self.files.measured, unsent.files)],
        )
        return Thread(conversation, earlier, [asked])

    def send(self, unsent: UnsentMessage) -> RunningReply:
        if not (unsent.text.strip() or unsent.files):
            raise RequestError("The message is empty. Type something, or attach a file.")
        thread = self.thread_with(unsent)
        return self._answer(thread, unsent.settings, lambda reply: [*thread.current, reply])

    def retry(self, identity: int, settings: Settings) -> RunningReply:
        conversation, earlier = self._reply(identity)
        return self._answer(self._thread(conversation, earlier.parent), settings, lambda r: [r])

    def give_results(self, identity: int, results: list[str], settings: Settings) -> RunningReply:
        conversation, _ = self._reply(identity)
        thread = self._thread(conversation, identity)
        asking = thread.current[-1]
        if not asking.calls or len(results) != len(asking.calls):
            raise RequestError("Each call needs one result. Reload the page.")
        for call, result in zip(asking.calls, results, strict=True):
            call.result = result

        def to_add(reply: Message) -> list[Message]:
            if self.store.conversation(conversation.id).children(identity):
                return [asking, reply]  # what followed the earlier results keeps them
            self.store.save(asking)
            return [reply]

        return self._answer(thread, settings, to_add)

    def resume(self, identity: int, settings: Settings) -> RunningReply:
        conversation, reply = self._reply(identity)
        thread = self._thread(conversation, reply.parent)

        def save(model: str) -> Message:
            if reply.calls or self.store.conversation(conversation.id).children(identity):
                raise RequestError("Only a conversation's last reply can be continued. Use Retry.")
            if self.store.message(identity) != reply:  # another server has written more meanwhile
                raise RequestError(OUT_OF_DATE)
            resumed = reply.model_copy(update=self._running_by(model))
            self.store.save(resumed)
            self.store.touch(resumed, settings.model_dump())
            return resumed

        begun = reply if reply.text or reply.thinking else None
        return self._start(replace(thread, begun=begun), settings, save)

    def revise(self, identity: int, text: str) -> None:
        """The edit becomes another version of the reply."""
        conversation, reply = self._reply(identity)
        kept = reply.model_dump(include={"conversation", "parent", "role", "thinking", "model"})
        with self.store.database.writing():
            self._require_idle(conversation.id)
            self.store.add([Message(**kept, text=text, state="edited")], conversation.settings)

    def show(self, identity: int) -> None:
        """Shows a message, and below it the versions that were last shown there."""
        conversation = self.store.conversation(self.store.message(identity).conversation)
        self.store.show_branch(conversation.id, conversation.last_shown_leaf(identity))

    def delete(self, conversation: str) -> None:
        self.stop(conversation)
        with self.store.database.writing():
            self._require_idle(conversation)
            self.store.delete(conversation)
        self.store.database.wipe_journal()

    def stop(self, conversation: str) -> None:
        if reply := self.running.get(conversation):
            reply.stop()
            reply.ended.wait(ENDING_SECONDS)

    def close(self) -> None:
        self.presence.close()
        self._stop_all()

    def _stop_all(self) -> None:
        for conversation in list(self.running):
            self.stop(conversation)

    def _reply(self, identity: int) -> tuple[Conversation, Message]:
        if (reply := self.store.message(identity)).role != "assistant":
            raise RequestError("That message is not a reply. Reload the page.")
        return self.store.conversation(reply.conversation), reply

    def _thread(self, conversation: Conversation, last: int | None) -> Thread:
        *earlier, current = conversation.exchanges(last)
        return Thread(conversation, earlier, self.store.messages(current))

    def _running_by(self, model: str) -> Json:
        return {"state": "running", "error": "", "model": model, "writer": self.store.writers.own}

    def _answer(
        self, thread: Thread, settings: Settings, to_add: Callable[[Message], list[Message]]
    ) -> RunningReply:
        """`to_add` gives the messages to store, of which the new reply is the last."""
        last = thread.current[-1]

        def save(model: str) -> Message:
            place: Json = {"conversation": last.conversation, "parent": last.id}
            reply = Message(role="assistant", **place, **self._running_by(model))
            return self.store.add(to_add(reply), settings.model_dump())

        return self._start(thread, settings, save)

    def _start(
        self, thread: Thread, settings: Settings, save: Callable[[str], Message]
    ) -> RunningReply:
        """`save` stores the reply of the model that it is given, once that has accepted it."""
        conversation = thread.current[0].conversation
        self._require_idle(conversation)
        work = self._submit(thread, settings)
        try:
            # The transaction keeps another server from starting between the check and the save.
            with self._starting:
                with self.store.database.writing():
                    self._require_idle(conversation)
                    message = save(work.appliance.name)
                reply = RunningReply(message, work, self.store, self._forget)
                self.running[message.conversation] = reply
        except BaseException:
            work.events.close()
            raise
        self.presence.note_tab()
        self.store.note_change()
        reply.start()
        return reply

    def _submit(self, thread: Thread, settings: Settings) -> Work:
        appliance = self.holder.appliance
        options = settings.options(appliance)
        if thread.begun:
            options["continue_final_message"] = True
            options["thinking"] |= not thread.begun.text  # or the rest of a thought is dropped
        fit = self.prompts.fit(appliance, thread, settings.system, options)
        prompt = self.prompts.messages(thread, settings.system, fit.dropped_exchanges)
        events = appliance.stream(prompt, truncate=True, **options)
        return Work(appliance, events, WaitEstimator(options), fit.dropped_turns, settings)

    def _require_idle(self, conversation: str) -> None:
        if conversation in self.running:
            raise RequestError("This conversation's last reply is still being written. Stop it.")
        if self.store.written_elsewhere(conversation):
            raise RequestError(
                "Another gemkiln server is writing this conversation's last reply. "
                "Wait for it, or stop it on that server's page."
            )

    def _forget(self, reply: RunningReply) -> None:
        del self.running[reply.message.conversation]
        self.store.note_change()

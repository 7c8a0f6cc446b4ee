"""What a person can do to a conversation. A refused action changes nothing."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel

from gemkiln import RequestError
from gemkiln.api.holder import ModelHolder
from gemkiln_ui.chat.files import Files
from gemkiln_ui.chat.prompts import begun, prompt_of
from gemkiln_ui.chat.running import RunningReply
from gemkiln_ui.chat.settings import Settings
from gemkiln_ui.history.records import Conversation, Json, Message, StoredFile
from gemkiln_ui.history.store import ConversationStore, GoneError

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
        self.files = Files(holder, store)
        # By conversation, each of which has one reply at a time.
        self.running: dict[str, RunningReply] = {}
        self._starting = threading.Lock()

    def thread_with(self, unsent: UnsentMessage) -> list[Message]:
        earlier = []
        if unsent.conversation:
            conversation = self.store.conversation(unsent.conversation)
            if unsent.parent not in (None, *conversation.messages):
                raise GoneError("This tab is out of date. Reload it.")
            earlier = conversation.thread(unsent.parent)
        asked = Message(
            conversation=unsent.conversation,
            parent=earlier[-1].id if earlier else None,
            role="user",
            text=unsent.text,
            files=[*map(self.files.measured, unsent.files)],
        )
        return [*earlier, asked]

    def send(self, unsent: UnsentMessage) -> RunningReply:
        if not (unsent.text.strip() or unsent.files):
            raise RequestError("The message is empty. Type something, or attach a file.")
        thread = self.thread_with(unsent)
        return self._answer(thread, unsent.settings, lambda reply: [thread[-1], reply])

    def retry(self, identity: int, settings: Settings) -> RunningReply:
        conversation, earlier = self._reply(identity)
        return self._answer(conversation.thread(earlier.parent), settings, lambda reply: [reply])

    def give_results(self, identity: int, results: list[str], settings: Settings) -> RunningReply:
        conversation, asking = self._reply(identity)
        if not asking.calls or len(results) != len(asking.calls):
            raise RequestError("Each call needs one result. Reload the page.")
        for call, result in zip(asking.calls, results, strict=True):
            call.result = result

        def to_add(reply: Message) -> list[Message]:
            if conversation.children(identity):  # what followed the earlier results keeps them
                return [asking, reply]
            self.store.save(asking)
            return [reply]

        return self._answer(conversation.thread(identity), settings, to_add)

    def resume(self, identity: int, settings: Settings) -> RunningReply:
        conversation, reply = self._reply(identity)
        if reply.calls or conversation.children(identity):
            raise RequestError("Only a conversation's last reply can be continued. Use Retry.")
        prompt = prompt_of(conversation.thread(reply.parent), settings.system, self.files)
        options = settings.options(self.holder.appliance)
        if reply.text or reply.thinking:
            prompt.append(begun(reply))
            options |= {"continue_final_message": True}
            options["thinking"] |= not reply.text  # or the rest of a thought would be dropped

        def save() -> Message:
            reply.state, reply.error, reply.stats = "running", "", None
            reply.model = self.holder.appliance.name
            self.store.save(reply)
            self.store.touch(reply, settings.model_dump())
            return reply

        return self._start(conversation.id, prompt, options, save)

    def revise(self, identity: int, text: str) -> None:
        """The edit becomes another version of the reply."""
        conversation, reply = self._reply(identity)
        self._require_idle(conversation.id)
        kept = reply.model_dump(include={"conversation", "parent", "role", "thinking", "model"})
        self.store.add([Message(**kept, text=text, state="edited")], conversation.settings)

    def stop(self, conversation: str) -> None:
        if reply := self.running.get(conversation):
            reply.stop()
            reply.ended.wait(ENDING_SECONDS)

    def close(self) -> None:
        for conversation in list(self.running):
            self.stop(conversation)

    def _reply(self, identity: int) -> tuple[Conversation, Message]:
        conversation = self.store.holding(identity)
        if conversation.messages[identity].role != "assistant":
            raise RequestError("That message is not a reply. Reload the page.")
        return conversation, conversation.messages[identity]

    def _answer(
        self,
        thread: Sequence[Message],
        settings: Settings,
        to_add: Callable[[Message], list[Message]],
    ) -> RunningReply:
        """`to_add` gives the messages to store, of which the new reply is the last."""
        last, appliance = thread[-1], self.holder.appliance
        place: Json = {
            "conversation": last.conversation,
            "parent": last.id,
            "model": appliance.name,
        }
        reply = Message(role="assistant", state="running", **place)

        def save() -> Message:
            return self.store.add(to_add(reply), settings.model_dump())

        prompt = prompt_of(thread, settings.system, self.files)
        return self._start(last.conversation, prompt, settings.options(appliance), save)

    def _start(
        self,
        conversation: str,
        prompt: list[Json],
        options: dict[str, Any],
        save: Callable[[], Message],
    ) -> RunningReply:
        self._require_idle(conversation)
        appliance = self.holder.appliance
        events = appliance.stream(prompt, truncate=True, **options)
        try:
            with self._starting:
                self._require_idle(conversation)
                with self.store.database.writing():
                    message = save()
                reply = RunningReply(message, events, appliance, self.store, self._forget)
                self.running[message.conversation] = reply
        except BaseException:
            events.close()
            raise
        reply.start()
        return reply

    def _require_idle(self, conversation: str) -> None:
        if conversation in self.running:
            raise RequestError("This conversation's last reply is still being written. Stop it.")

    def _forget(self, reply: RunningReply) -> None:
        del self.running[reply.message.conversation]

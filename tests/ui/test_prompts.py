"""The page counts each exchange once, and must come to the prompt that `truncate` would make."""

from contextlib import closing

import pytest

from gemkiln.api.holder import ModelHolder
from gemkiln_ui.chat.actions import Chat, UnsentMessage
from gemkiln_ui.chat.settings import Settings
from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import Call, Message
from gemkiln_ui.history.store import ConversationStore
from tests.support.scripted import saying


@pytest.mark.parametrize("context", [300, 700, 1000, 4096])
def test_the_count_and_the_dropped_turns_are_those_of_the_whole(bundles, tmp_path, context):
    call = Call(id="c", name="look", arguments={"at": "x"}, result="a cat")
    replies = [
        [{"text": "Plain " * 9, "thinking": "Hm"}],
        [{"text": ""}],
        [{"calls": [call], "thinking": "So"}, {"text": "A cat."}],
        [{"calls": [call]}],
    ]
    messages = []
    for n, parts in enumerate(replies * 3):
        messages += [Message(role="user", text=f"Question {n}")]
        messages += [Message(role="assistant", **part) for part in parts]
    with (
        closing(ModelHolder(model := saying(bundles(), "Ok", context=context))) as holder,
        closing(Database(tmp_path)) as database,
        closing(store := ConversationStore(database)),
        closing(Chat(holder, store)) as chat,
    ):
        last, settings = store.add(messages, {}), Settings(system="Be brief.", thinking=True)
        place = {"conversation": last.conversation, "parent": last.id}
        thread = chat.thread_with(unsent := UnsentMessage(**place, text="Hi", settings=settings))
        whole, options = chat.prompts.messages(thread, "Be brief.", 0), settings.options(model)
        expected = model.chat(whole, truncate=True, **options).stats
        fit = chat.prompts.fit(model, thread, "Be brief.", options)
        assert fit.tokens == model.count_tokens(whole, **options)
        assert fit.kept_tokens == expected.prompt_tokens

        read, read_messages = [], store.messages
        store.messages = lambda ids: read.extend(ids := list(ids)) or read_messages(ids)
        chat.prompts.fit(model, thread, "Be brief.", options)
        assert read == thread.earlier[-1]

        assert (reply := chat.send(unsent)).ended.wait(30)
        for figure in ("prompt_tokens", "dropped_messages"):
            assert reply.message.stats[figure] == getattr(expected, figure)
        assert bool(expected.dropped_messages) == (context < 4096)

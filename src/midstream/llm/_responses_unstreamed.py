"""Keep the text of Responses servers that send some of it without deltas."""

from midstream.llm._draft import Choice, Text
from midstream.llm._values import Json, as_label, as_objects, as_text
from midstream.llm.events import Events


class UnstreamedText:
    """Takes text from the events that close a part or an item, if no delta brought it before."""

    def __init__(self, choice: Choice) -> None:
        self._texts = {
            "output_text": choice.text,
            "refusal": choice.refusal,
            "reasoning_text": choice.reasoning,
            "summary_text": choice.reasoning,
        }
        self._taken = dict.fromkeys(self._texts.values(), 0)
        # How much had been streamed when the last item closed, and so before each open item.
        self._settled = dict(self._taken)
        self._before: dict[int | None, dict[Text, int]] = {}
        self._taken_from: set[tuple[int | None, Text]] = set()

    def open_item(self, index: int | None) -> None:
        self._before[index] = self._settled

    def read_part(self, index: int | None, part: Json, events: Events) -> None:
        text = self._texts.get(as_label(part.get("type")))
        if text is None or len(text) - self._taken[text] > self._before.get(index, {}).get(text, 0):
            return
        length = len(text)
        text.add(as_text(part.get("text") or part.get("refusal")), events)
        self._taken[text] += len(text) - length
        self._taken_from.add((index, text))

    def close_item(self, index: int | None, item: Json, events: Events) -> None:
        parts = as_objects(item.get("summary")) + as_objects(item.get("content"))
        for part in [part for part in parts if not self._was_taken(index, part)]:
            self.read_part(index, part, events)
        self._settled = {text: len(text) - taken for text, taken in self._taken.items()}

    def _was_taken(self, index: int | None, part: Json) -> bool:
        return (index, self._texts.get(as_label(part.get("type")))) in self._taken_from

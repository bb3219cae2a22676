"""What a model is given. Its text is encoded only when its ids are needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rlx_run.model.vision.layout import Shown, with_picture_tokens
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tools.formats import FORMATS, ReplyFormat

EXACTLY_COUNTED_CHARACTERS = 200_000
SLICE_CHARACTERS = 16_384


@dataclass(frozen=True)
class Prompt:
    tokenizer: Tokenizer
    text: str | None  # unless it was given as ids
    parts: Sequence[str | int]  # text that is yet to be encoded, and ids
    is_chat: bool = False
    reply_format: ReplyFormat = FORMATS["bare"]
    truncated_tokens: int = 0
    dropped_messages: int = 0  # the oldest ones, which did not fit the context
    pictures: Sequence[Shown] = ()
    # After a header such as "Assistant:", the model writes a space that is no part of its reply.
    space_is_due: bool = False

    @cached_property
    def ids(self) -> list[int]:
        ids = self.tokenizer.encode_parts(self.parts)
        if self.pictures:
            token_id = self.tokenizer.control_ids[self.pictures[0].encoder.TOKEN]
            ids = with_picture_tokens(ids, token_id, self.pictures)
        return ids if self.text is None else self.tokenizer.with_bos(ids)

    @property
    def plain_ids(self) -> list[int]:
        """For users, who expect a picture's tokens to equal their id."""
        return list(map(int, self.ids)) if self.pictures else self.ids

    def fits(self, limit: int) -> bool:
        return not self.far_past(limit) and len(self.ids) <= limit

    def far_past(self, limit: int) -> int | None:
        """About how many tokens it has, if the start of a huge text already has too many."""
        size = sum(len(part) if isinstance(part, str) else 1 for part in self.parts)
        if self.text is None or size <= max(limit, EXACTLY_COUNTED_CHARACTERS):
            return None
        count = seen = 0
        for part in self.parts:
            for at in range(0, len(part) if isinstance(part, str) else 1, SLICE_CHARACTERS):
                some = part[at : at + SLICE_CHARACTERS] if isinstance(part, str) else part
                count += len(self.tokenizer.encode_parts([some]))
                seen += len(some) if isinstance(some, str) else 1
                if count > 1.1 * limit + 100:  # each cut may have added a token or two
                    return count * size // seen
        return None

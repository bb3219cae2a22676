"""Ends a reply at a stop string, however its text is cut into tokens."""

from collections.abc import Mapping, Sequence

from rlx_run.text.tokenizer.roles import spelled_in

STAND_INS = range(0xD800, 0xE000)  # surrogates, which no decoded text has


class StopStrings:
    """Lets text through up to the first stop string, and never a part of one."""

    def __init__(self, stops: Sequence[str], control_ids: Mapping[str, int] = {}) -> None:
        """A control token adds no text, so one that a stop string spells gets a stand-in."""
        self._held = ""
        self.hit: str | None = None
        self._stand_ins: dict[int, str] = {}
        variants = list(stops)
        spelled = sorted(spelled_in("".join(stops), control_ids), key=len, reverse=True)
        for spelling, stand_in in zip(spelled, map(chr, STAND_INS), strict=False):
            self._stand_ins[control_ids[spelling]] = stand_in
            variants = [stop.replace(spelling, stand_in) for stop in variants]
        self._stops = dict(zip([*variants, *stops], [*stops, *stops], strict=True))

    def push(self, text: str, last: bool, hidden_id: int = -1) -> str:
        passed = self._push(text + self._stand_ins.get(hidden_id, ""), last)
        return passed.encode(errors="ignore").decode()  # less the stand-ins

    def _push(self, text: str, last: bool) -> str:
        text = self._held + text
        # The stop string that is complete first wins, however the text was cut into tokens.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.hit = self._stops[min(found)[2]]
            return text[: min(found)[1]]
        open_ended = (i for i in range(len(text)) if self._begins_one(text[i:]))
        safe = len(text) if last else next(open_ended, len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_one(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

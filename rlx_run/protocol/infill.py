"""llama.cpp's route for filling in the middle, which editors call."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from rlx_run.errors import UsageError
from rlx_run.protocol.bodies import PLAIN_OPTIONS, Items, Json, ModelName, PlainOptions, Strict
from rlx_run.protocol.request import NeutralRequest
from rlx_run.runner.results import Generation, Token
from rlx_run.text.chat.infill import RelatedFile

USUAL_TOKENS = 256


class Extra(Strict):
    text: str
    filename: str = ""
    time: Any = None


class InfillRequest(PlainOptions):  # type: ignore[misc]
    model: ModelName = ""
    input_prefix: str = ""
    prompt: str = Field("", description="The rest of the prefix, such as the current line.")
    input_suffix: str = ""
    input_extra: Items[Extra] = []  # noqa: RUF012 - pydantic copies it
    n_predict: int | None = None
    n_indent: Annotated[int, Field(ge=0, le=1000)] = Field(
        0, description="The reply ends before a later line that is indented less than this."
    )
    stop: Items[str] = []  # noqa: RUF012
    stream: bool = False
    # A limit on time would make the reply depend on the machine, so those have no effect.
    t_max_prompt_ms: int = 0
    t_max_predict_ms: int = 0
    samplers: Any = None
    response_fields: Any = None
    cache_prompt: bool = True
    id_slot: int = -1

    def neutral(self) -> NeutralRequest:
        if self.stream and self.n_indent:
            raise UsageError("n_indent cannot be used with stream")
        options = self.model_dump(include=set(PLAIN_OPTIONS))
        options |= {"suffix": self.input_suffix, "stop": self.stop or None}
        if self.n_predict is not None:
            options["max_tokens"] = self.n_predict
        return NeutralRequest(
            options,
            prompts=[self.input_prefix + self.prompt],
            related_files=[RelatedFile(one.filename, one.text) for one in self.input_extra],
            usual_max_tokens=USUAL_TOKENS,
        )


class InfillResponse:
    def __init__(self, model: str, request: InfillRequest) -> None:
        self._model, self._indent = model, request.n_indent

    def whole(self, results: Sequence[Generation]) -> Json:
        text = results[0].text
        if self._indent:
            text = re.split(rf"\n[ \t]{{0,{self._indent - 1}}}\S", text, maxsplit=1)[0]
        return self._ending(results[0]) | {"content": text}

    def first_chunks(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, index: int, event: Token | Generation) -> Iterator[Json]:
        if isinstance(event, Token) and event.text:
            yield {"content": event.text, "stop": False}

    def last_chunks(self, results: Sequence[Generation]) -> Iterator[Json]:
        yield self._ending(results[0]) | {"content": ""}

    def heartbeat(self) -> Json:
        return {"content": "", "stop": False}

    def _ending(self, result: Generation) -> Json:
        prompt, reply = len(result.prompt_token_ids), len(result.token_ids)
        timings = _timings("prompt", prompt - result.cached_tokens, result.timings.prefill_s)
        return {
            "model": self._model,
            "stop": True,
            "stop_type": "limit" if result.finish_reason == "length" else "eos",
            "truncated": False,
            "tokens_evaluated": prompt,
            "tokens_cached": result.cached_tokens,
            "tokens_predicted": reply,
            "timings": timings | _timings("predicted", reply, result.timings.decode_s),
        }


def _timings(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{name}_per_second": tokens / seconds if seconds else 0,
    }

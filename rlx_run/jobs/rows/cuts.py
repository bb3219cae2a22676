"""What a record says of a reply that was cut short."""

from rlx_run.jobs.rows.row import Record

# The rows with these errors have no usable answer.
NO_MEMORY = "the answer was cut: the memory is full, so raise --kv-cache-size or --max-memory-gb"
STILL_THINKING = "the model was still thinking; raise --max-tokens, or pass --no-think"
UNMET = "the answer was cut short; raise --max-tokens"
UNUSABLE = (NO_MEMORY, STILL_THINKING, UNMET)
# This row has the start of a free answer, which may be all that was wanted.
AT_THE_LIMIT = "the answer stops at the token limit"


def why_unusable(result: Record, is_cut_short: bool) -> str | None:
    """`result` has the fields of a `Generation`, and `is_cut_short` is its property."""
    if result.get("out_of_memory"):
        return NO_MEMORY
    has_thought = result.get("finish_reason") == "length" and result["reasoning"]
    if has_thought and not (result["text"].strip() or result["tool_calls"]):
        return STILL_THINKING
    return UNMET if is_cut_short else None

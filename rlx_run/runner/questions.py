"""One question, asked of many texts: what `batch` does with a table, for Python's values."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

from rlx_run.errors import Message, RlxError, UsageError
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.options.generation import GenerationOptions
from rlx_run.pictures import from_user, is_picture_name
from rlx_run.runner.calibration import check_all_labels, check_calibration, fit_offsets
from rlx_run.runner.checks import check_prompt, suggesting_truncation
from rlx_run.runner.results import Generation, share_of
from rlx_run.text.answers import AnswerKey
from rlx_run.text.cells import cell_text
from rlx_run.text.chat.inputs import Example, user_prompt
from rlx_run.text.chat.messages import Placed, with_pictures
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.row_template import Template, folded
from rlx_run.text.tokenizer.base import Tokenizer

# Texts or rows, each with its right answer.
Labelled = Iterable[tuple[Any, Any]] | Mapping[str, Any]


class Label(str):
    """A label that a model chose, with the `probabilities` of all."""

    probabilities: dict[str, float]

    @classmethod
    def of(cls, result: Generation) -> Self:
        result.check_whole()
        label = cls(result.text)
        label.probabilities = result.choice_probabilities or {}
        return label

    @property
    def probability(self) -> float:
        return share_of(self, self.probabilities) or 0.0


class Answerer(Protocol):
    """The runner, which imports this module."""

    tokenizer: Tokenizer
    config: LlamaBaseConfig
    max_seq: int

    def answer_many(
        self, make: Callable[[Any], Prompt], inputs: Iterable[Any], job: GenerationOptions
    ) -> Iterator[Generation]: ...


class Question:
    def __init__(
        self,
        runner: Answerer,
        template: str,
        system: str | None,
        options: GenerationOptions,
        key: AnswerKey,
    ) -> None:
        self._runner, self._template, self._system = runner, Template(template), system
        self.options, self._key, self._examples = options, key, list[Example]()

    def learn(self, examples: Labelled, calibrate: Labelled | None) -> None:
        self._examples = self._labelled(examples, "examples")
        self.learnt = {example._replace(answer="") for example in self._examples}
        if calibrate is not None:
            check_calibration(self.options)
            rows = self._labelled(calibrate, "calibrate")
            self.learnt |= {row._replace(answer="") for row in rows}
            check_all_labels(self.options, truths := [row.answer for row in rows])
            results = self.answers(rows, "calibrate")
            shares = [Label.of(result).probabilities for result in results if result]
            self.options = replace(self.options, choice_offset=fit_offsets(shares, truths))

    def prompt_for(self, item: Any) -> Example | None:
        """`item` is a row with named cells, or the template's only cell. None if it is empty.

        A picture is a `Path`, bytes or one of Pillow's, or any path in a column named `image`.
        """
        template = self._template
        if isinstance(item, Mapping):
            places = template.places_in([*map(str, item)], "the rows")
            values = {name: [*item.values()][at] for name, at in places.items()}
        elif not template.names and _is_picture("image", item):
            values = {"image": item}
        elif len(template.names) < 2:
            template.check_names_a_column()
            values = {template.names[0]: item}
        else:
            problem = "{template} names several columns, so each text must be a dict that has them"
            raise UsageError(Message(problem))
        shown = [name for name, value in values.items() if _is_picture(name, value)]
        cells = {
            name: name if name in shown else cell_text(value) for name, value in values.items()
        }
        if not any(map(str.strip, cells.values())):
            return None
        text, pictures = (template.with_pictures(shown) if shown else template).fill(cells)
        return Example(text, "", tuple(Placed(at, from_user(values[x])) for at, x in pictures))

    def answers(self, prompts: Sequence[Example | None], name: str) -> Iterator[Generation | None]:
        """All are checked first, so that no work is lost to a late error."""
        for index, text in enumerate(prompts):
            try:
                with suggesting_truncation(self.options):
                    if text is not None:
                        check_prompt(self._prompt(text), self._runner.config, self._runner.max_seq)
            except RlxError as error:
                raise error.within(f"{name}, at index {index}") from None
        results = self._runner.answer_many(self._prompt, filter(None, prompts), self.options)
        return (next(results) if text else None for text in prompts)

    def _prompt(self, asked: Example) -> Prompt:
        text = [with_pictures(asked.prompt, asked.pictures)] if asked.pictures else asked.prompt
        tokenizer, max_seq = self._runner.tokenizer, self._runner.max_seq
        return user_prompt(
            tokenizer, text, self.options, self._system, False, max_seq, self._examples
        )

    def _labelled(self, given: Labelled, name: str) -> list[Example]:
        examples = []
        pairs: Any = given.items() if isinstance(given, Mapping) else given
        if hasattr(pairs, "itertuples"):  # a data frame of two columns
            pairs = pairs.itertuples(index=False)
        for index, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise UsageError(f"{name} takes pairs of a text and its answer, as zip makes them")
            prompt, cells = self.prompt_for(pair[0]), cells_for(self._key, pair[1])
            if self._key.expected(cells, f"{name}, at index {index},") and prompt:
                examples.append(prompt._replace(answer=self._key.reply(cells)))
        return examples


def _is_picture(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return folded(name) == "image" and is_picture_name(value)
    return isinstance(value, os.PathLike | bytes) or hasattr(value, "getexif")


def cells_for(key: AnswerKey, value: Any) -> list[str]:
    """A right answer is one value, or a row that has the key's columns."""
    if not isinstance(value, Mapping):
        if len(key.columns) > 1:
            raise UsageError(f"each answer must be a dict with {', '.join(key.columns)}")
        return [cell_text(value)]
    if key.fields[0].key is None and key.columns[0] not in value:
        return [cell_text(dict(value))]
    return [cell_text(value.get(column)) for column in key.columns]


def items_of(given: Iterable[Any], name: str) -> list[Any]:
    """Iterating over a data frame would give only the names of its columns."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise UsageError(f"{name} must be a list, even if there is only one")
    frame: Any = given
    if hasattr(frame, "columns") and hasattr(frame, "to_dict"):
        return list(frame.to_dicts() if hasattr(frame, "to_dicts") else frame.to_dict("records"))
    return list(given)


def labels_of(given: Iterable[Any]) -> list[str]:
    return [cell_text(label) for label in items_of(given, "labels")]

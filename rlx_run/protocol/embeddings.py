"""OpenAI's embeddings, and reranking in the shape that Cohere, Jina and llama.cpp share."""

import base64
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from rlx_run.errors import UsageError
from rlx_run.options.generation import RerankOptions, VectorOptions
from rlx_run.protocol.bodies import Items, Strict, Texts, as_several
from rlx_run.runner.embedder import Embedded

MAX_TEXTS = 2048  # as at OpenAI
Count = Annotated[int, Field(ge=1)]


class _Shared(Strict):
    model: str = Field("", description="Any name gets the one model that serves this route.")
    truncate: bool | Literal["head", "tail", "middle"] = Field(
        False, validation_alias=AliasChoices("truncate", "truncation")
    )
    prompt_name: str | None = None
    user: str = ""


class EmbeddingRequest(_Shared):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None

    def task(self) -> tuple[list[Any], VectorOptions]:
        texts = as_several(self.input)
        _check_count(texts, "input")
        names = {"truncate", "prompt_name", "dimensions"}
        return texts, VectorOptions.from_keywords(self.model_dump(include=names))

    def response(self, model: str, result: Embedded) -> dict[str, Any]:
        def encoded(row: Any) -> Any:
            if self.encoding_format == "float":
                return row.tolist()
            return base64.b64encode(row.astype("<f4").tobytes()).decode()

        data = [
            {"object": "embedding", "index": index, "embedding": encoded(row)}
            for index, row in enumerate(result.rows)
        ]
        return _whole(model, result) | {"data": data}


class Document(Strict):
    text: str


class RerankRequest(_Shared):
    query: str
    documents: Items[str | Document]
    top_n: Count | None = None
    return_documents: bool = False

    def task(self) -> tuple[list[Any], RerankOptions]:
        _check_count(self.documents, "documents")
        names = {"truncate", "prompt_name", "query"}
        return self._texts, RerankOptions.from_keywords(self.model_dump(include=names))

    def response(self, model: str, result: Embedded) -> dict[str, Any]:
        texts, results = self._texts, list[Any](result.ranked(self.top_n))
        if self.return_documents:
            results = [one | {"document": {"text": texts[one["index"]]}} for one in results]
        return _whole(model, result) | {"results": results}

    @property
    def _texts(self) -> list[str]:
        return [one if isinstance(one, str) else one.text for one in self.documents]


def _check_count(texts: list[Any], field: str) -> None:
    if not 0 < len(texts) <= MAX_TEXTS:
        raise UsageError(f"{field} has {len(texts):,} items; it takes from 1 to {MAX_TEXTS:,}")


def _whole(model: str, result: Embedded) -> dict[str, Any]:
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return {"object": "list", "model": model, "usage": usage}

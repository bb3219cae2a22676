"""OpenAI's embeddings, and reranking in the shape that Cohere, Jina and llama.cpp share."""

import base64
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from rlx_run.errors import UsageError
from rlx_run.options.generation import RerankOptions, VectorOptions
from rlx_run.protocol.bodies import Items, ModelName, Strict, Texts, as_several
from rlx_run.runner.embedder import Embedded

MAX_TEXTS = 2048  # as at OpenAI
Count = Annotated[int, Field(ge=1)]


class _Shared(Strict):
    model: ModelName = ""
    truncate: bool | Literal["head", "tail", "middle"] | None = Field(
        None, validation_alias=AliasChoices("truncate", "truncation")
    )
    prompt_name: str | None = None
    user: str = ""

    def _options(self, truncate: str | None, *names: str) -> dict[str, Any]:
        """`truncate` is the server's default."""
        given = self.model_dump(include={"prompt_name", *names})
        return given | {"truncate": truncate if self.truncate is None else self.truncate}


class EmbeddingRequest(_Shared):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None

    def task(self, truncate: str | None) -> tuple[list[Any], VectorOptions]:
        texts = as_several(self.input)
        check_count(texts, "input")
        return texts, VectorOptions.from_keywords(self._options(truncate, "dimensions"))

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


class RerankRequest(_Shared):
    query: str
    documents: Items[str | dict[str, Any]]
    rank_fields: Items[str] = Field(
        ["text"], min_length=1, max_length=100, description="Of a document that is an object."
    )
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = None
    max_chunks_per_doc: Literal[1] = 1
    priority: int = 0  # It changes no result.

    def task(self, truncate: str | None) -> tuple[list[Any], RerankOptions]:
        check_count(self.documents, "documents")
        # Cohere's clients send a limit to have documents cut, and know nothing of the model's own.
        truncate = truncate or ("tail" if self.max_tokens_per_doc else None)
        options = self._options(truncate, "query", "max_tokens_per_doc")
        return list(map(self._text_of, self.documents)), RerankOptions.from_keywords(options)

    def response(self, model: str, result: Embedded) -> dict[str, Any]:
        results = list[Any](result.ranked(self.top_n))
        for one in results if self.return_documents else ():
            document = self.documents[one["index"]]
            one["document"] = {"text": document} if isinstance(document, str) else document
        return _whole(model, result) | {"results": results}

    def _text_of(self, document: str | dict[str, Any]) -> str:
        if isinstance(document, str):
            return document
        texts = [document[name] for name in self.rank_fields if name in document]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise UsageError(f"a document has no text in {', '.join(self.rank_fields):.100}")
        return "\n".join(texts)


def check_count(texts: list[Any], field: str) -> None:
    if not 0 < len(texts) <= MAX_TEXTS:
        raise UsageError(f"{field} has {len(texts):,} items; it takes from 1 to {MAX_TEXTS:,}")


def _whole(model: str, result: Embedded) -> dict[str, Any]:
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return {"object": "list", "model": model, "usage": usage}

"""`serve`."""

import os
from contextlib import ExitStack
from dataclasses import replace

from rlx_run.cli import terminal
from rlx_run.cli.command import Invocation
from rlx_run.errors import UsageError
from rlx_run.families import FAMILIES
from rlx_run.options.commands import QuietOptions, RequestDefaults, ServerOptions
from rlx_run.options.generation import GenerationOptions, TemplateOptions, Use
from rlx_run.options.loading import ModelOptions
from rlx_run.options.settings import cleaned


def serve(
    model: ModelOptions,
    template: TemplateOptions,
    defaults: RequestDefaults,
    options: ServerOptions,
    output: QuietOptions,
    invocation: Invocation,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's routes and a chat page.

    rlx-run serve model.gguf
    rlx-run serve model.gguf --host 0.0.0.0 --port 9000 --api-key SECRET
    rlx-run serve model.gguf --embedding-weights sentence-transformers/all-MiniLM-L6-v2
    """
    named: dict[Use, str | None] = {
        "embed": options.embedding_weights,
        "rerank": options.rerank_weights,
    }
    others = {use: _options_of(name, invocation) for use, name in named.items() if name}
    main_use = next(iter(others), None) if model.weights is None else None
    if main_use:
        own = others.pop(main_use)
        model = replace(own, **model.picked(invocation.values))
    model.required_weights()
    if os.environ.get("RLX_API_KEY") == "" and not options.api_key:  # a secret that failed to load
        raise UsageError("RLX_API_KEY is empty; give it a key, or unset it to serve without one")
    import secrets

    from rlx_run.runner.companions import load_together
    from rlx_run.server import app
    from rlx_run.server.guard import is_loopback
    from rlx_run.text.chat.rendering import chat_prompt

    builder = FAMILIES["run"].builder(**vars(model)).progress(terminal.progress)
    with app.bind(options) as listener, ExitStack() as stack:
        source = builder.open_source(main_use)
        if template.changed(*vars(template)):  # a mistake shows now, and not to each client
            source.require("generate")
            trial = [{"role": "user", "content": "?"}]
            chat_prompt(source.tokenizer, trial, GenerationOptions(**vars(template)))
        runners = load_together(source, model, others, terminal.progress)
        for runner in runners.values():
            stack.enter_context(runner)
        terminal.progress.enabled = False
        runners[source.use].name = options.alias or source.name
        if not (is_loopback(options.host) or options.api_key or options.no_api_key):
            options = replace(options, api_key=(secrets.token_urlsafe(24),))
            terminal.write_aside(  # even with --quiet, since nobody could call without it
                f"clients must send the API key {options.api_key[0]} "
                "(--api-key sets your own, and --no-api-key lets anyone in)\n",
                style=None,
            )
        app.serve(listener, runners, options, vars(template) | defaults.picked(invocation.values))


def _options_of(name: str, invocation: Invocation) -> ModelOptions:
    """Of a second model, which takes the flags of its alias and no others."""
    declarations = ModelOptions.declarations()
    given = invocation.settings.alias(name).items()
    values = {
        key: cleaned(key, value, declarations[key]) for key, value in given if key in declarations
    }
    return ModelOptions.from_keywords({"weights": name} | values)

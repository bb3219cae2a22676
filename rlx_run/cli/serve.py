"""`serve`."""

import os
from dataclasses import replace

from rlx_run.cli import terminal
from rlx_run.cli.command import Invocation
from rlx_run.errors import UsageError
from rlx_run.options.commands import (
    QuietOptions,
    RequestDefaults,
    ServedModelOptions,
    ServerOptions,
)
from rlx_run.options.generation import TemplateOptions


def serve(
    model: ServedModelOptions,
    template: TemplateOptions,
    defaults: RequestDefaults,
    options: ServerOptions,
    output: QuietOptions,
    invocation: Invocation,
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's APIs, with a chat page.

    rlx-run serve model.gguf
    rlx-run serve
    rlx-run serve -w large.gguf -w small.gguf --only-named
    rlx-run serve model.gguf --host 0.0.0.0 --port 9000 --api-key SECRET
    rlx-run serve model.gguf --embedding-weights sentence-transformers/all-MiniLM-L6-v2
    """
    if os.environ.get("RLX_API_KEY") == "" and not options.api_key:  # a secret that failed to load
        raise UsageError("RLX_API_KEY is empty; give it a key, or unset it to serve without one")
    import secrets

    from rlx_run.server import app
    from rlx_run.server.guard import is_loopback
    from rlx_run.server.models.flags import ModelFlags
    from rlx_run.server.models.residency import Residency
    from rlx_run.server.models.startup import first_models

    given, values = invocation.given, invocation.values
    flags = ModelFlags(values, invocation.settings)
    with (
        app.bind(options) as listener,
        Residency(model.threads, flags.max_memory_gb()) as residency,
    ):
        catalog = first_models(residency, flags, options, given, values, terminal.progress)
        terminal.progress.enabled = False
        if not (is_loopback(options.host) or options.api_key or options.no_api_key):
            options = replace(options, api_key=(secrets.token_urlsafe(24),))
            terminal.write_aside(  # even with --quiet, since nobody could call without it
                f"clients must send the API key {options.api_key[0]} "
                "(--api-key sets your own, and --no-api-key lets anyone in)\n",
                style=None,
            )
        app.serve(listener, catalog, residency, options)

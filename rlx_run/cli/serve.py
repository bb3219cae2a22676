"""`serve`."""

import os

from rlx_run.cli import terminal
from rlx_run.command_options import QuietOptions, ServerOptions
from rlx_run.errors import UsageError
from rlx_run.families import FAMILIES
from rlx_run.options import GenerationOptions, ModelOptions, TemplateOptions


def serve(
    model: ModelOptions, template: TemplateOptions, options: ServerOptions, output: QuietOptions
) -> None:
    """Serve a model over HTTP, with OpenAI's routes and a chat page.

    rlx-run serve model.gguf
    rlx-run serve model.gguf --host 0.0.0.0 --port 9000 --api-key SECRET
    """
    model.required_weights()
    if os.environ.get("RLX_API_KEY") == "" and not options.api_key:  # a secret that failed to load
        raise UsageError("RLX_API_KEY is empty; give it a key, or unset it to serve without one")
    from rlx_run.server import app
    from rlx_run.text.prompt import chat_prompt

    builder = FAMILIES["run"].builder(**vars(model))
    with app.bind(options) as listener, builder.progress(terminal.progress).build() as runner:
        terminal.progress.enabled = False
        if template.changed(*vars(template)):  # a mistake shows now, and not to each client
            trial = [{"role": "user", "content": "?"}]
            chat_prompt(runner.tokenizer, trial, GenerationOptions(**vars(template)))
        app.serve(listener, runner, template, options)

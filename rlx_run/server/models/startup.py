"""Opens the models of the command line, so that a mistake shows now and not to each client."""

from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.options.commands import ServerOptions
from rlx_run.options.generation import GenerationOptions, TemplateOptions, Use
from rlx_run.options.settings import Layer, Value
from rlx_run.progress import Progress
from rlx_run.server.models.catalog import Catalog
from rlx_run.server.models.entry import Entry, entry_for, open_source
from rlx_run.server.models.flags import ModelFlags, Setup, split
from rlx_run.server.models.residency import Residency
from rlx_run.text.chat.rendering import chat_prompt


def first_models(
    residency: Residency,
    flags: ModelFlags,
    options: ServerOptions,
    given: Layer,
    values: Layer,
    progress: Progress,
) -> Catalog:
    """Loads the first model, and those to embed and rank with, which then stay loaded.

    `given` are the values on the command line, and `values` those that were set anywhere.
    """
    catalog, settings = Catalog(flags, options.only_named), flags.settings()

    def add(typed: str, setup: Setup, use: Use | None = None) -> Entry:
        name = _checked_name(setup, use, progress)
        name = flags.alias_named(typed) or name  # whose weights' own name is another model
        entry = entry_for(options.alias if options.alias and not catalog.served else name, setup)
        catalog.add(entry, typed, name)
        return entry

    named: dict[Use, str | None] = {
        "embed": options.embedding_weights,
        "rerank": options.rerank_weights,
    }
    companions = {use: name for use, name in named.items() if name}
    first = None
    if "weights" in values:
        first = add(str(settings.model([given, _of_environment(values)], "serve")), split(values))
        if first.card.use in companions:
            raise UsageError(f"two models were given to {first.card.use} with; leave one out")
    elif companions:
        use = next(iter(companions))
        name = companions.pop(use)
        first = add(
            name, split({"weights": Value(name, "the flag")} | settings.alias(name) | values), use
        )
    elif options.only_named or options.alias:
        flag = options.changed("only_named", "alias")[0]
        raise UsageError(Message("{} needs a model; name one with {weights}", flag))
    for use, name in companions.items():
        residency.load_now(add(name, flags.for_model(name, False), use), progress, pin=True)
    for name in given["weights"].more if "weights" in given else ():
        add(name, flags.for_model(name, True))
    if first:
        residency.load_now(first, progress)
    elif not catalog.entries():
        raise UsageError(
            "no model was given, and none is downloaded; name a file, a folder or an owner/name"
        )
    return catalog


def _checked_name(setup: Setup, use: Use | None, progress: Progress) -> str:
    """Downloads the model and its image encoder if need be."""
    source, defaults = open_source(setup.options, progress), setup.defaults
    source.require(use or source.use)
    if setup.options.mmproj:
        source.image_encoder.require()
    try:
        source.image_encoder.find()  # No request can download it.
    except RlxError as error:
        log.warning(Message("{} is served without pictures: {}", source.name, error))
    template = TemplateOptions(**{name: defaults[name] for name in TemplateOptions.declarations()})
    if template.changed(*vars(template)):
        source.require("generate")
        trial = [{"role": "user", "content": "?"}]
        chat_prompt(source.tokenizer, trial, GenerationOptions(**vars(template)))
    return source.name


def _of_environment(values: Layer) -> Layer:
    return {name: one for name, one in values.items() if one.origin == "environment"}

"""The server's app for one model, without a socket."""

from rlx_run.options.loading import ModelOptions
from rlx_run.server import app
from rlx_run.server.models.catalog import Catalog
from rlx_run.server.models.entry import entry_for
from rlx_run.server.models.flags import Setup
from rlx_run.server.models.residency import Residency

CHATML = {"chat_template": "chatml"}


def app_for(weights, options, defaults=CHATML, **model):
    """The app, and the runner of its one model."""
    catalog, residency = Catalog(), Residency(model.get("threads"))
    catalog.add(
        entry := entry_for(weights.name, Setup(ModelOptions(weights=weights, **model), defaults))
    )
    return app.make_app(catalog, residency, options), residency.load_now(entry)

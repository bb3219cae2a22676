"""Where the names that the package exports lazily come from."""

from typing import TYPE_CHECKING

from rlx_run.engine.sampling import TokenLogprob as TokenLogprob
from rlx_run.families.any import LlamaBaseRunnerBuilder as LlamaBaseRunnerBuilder
from rlx_run.families.any import load as load
from rlx_run.families.bonsai import BonsaiRunner as BonsaiRunner
from rlx_run.families.bonsai import BonsaiRunnerBuilder as BonsaiRunnerBuilder
from rlx_run.families.llama2 import Llama2Runner as Llama2Runner
from rlx_run.families.llama2 import Llama2RunnerBuilder as Llama2RunnerBuilder
from rlx_run.families.llama32 import Llama32Runner as Llama32Runner
from rlx_run.families.llama32 import Llama32RunnerBuilder as Llama32RunnerBuilder
from rlx_run.model.config import LlamaBaseConfig as LlamaBaseConfig
from rlx_run.model.rope import RopeConfig as RopeConfig
from rlx_run.options.keywords import GenerationKeywords as GenerationKeywords
from rlx_run.options.keywords import ModelKeywords as ModelKeywords
from rlx_run.runner.async_stream import AsyncStream as AsyncStream
from rlx_run.runner.base import LlamaBaseRunner as LlamaBaseRunner
from rlx_run.runner.conversation import Conversation as Conversation
from rlx_run.runner.questions import Label as Label
from rlx_run.runner.results import Generation as Generation
from rlx_run.runner.results import Timings as Timings
from rlx_run.runner.results import Token as Token
from rlx_run.runner.stream import Stream as Stream
from rlx_run.text.tools.calls import ToolCall as ToolCall

if TYPE_CHECKING:  # These are imported apart, since they bring in all that jobs need.
    from rlx_run.jobs.eval.library import evaluate as evaluate
    from rlx_run.jobs.eval.results import Evaluation as Evaluation

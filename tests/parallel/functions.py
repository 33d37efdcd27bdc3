"""Quick `train_func`s that do not import JAX, and what the tests of sweeps share."""

import csv
import os
import sys
import time
from pathlib import Path
from types import ModuleType


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def square(params):
    """Counts its calls. With a file named `broken` in the working folder, does what `fault` says."""
    with open(Path(params["logdir"], "calls"), "a") as file:
        file.write("x")
    fault = params.get("fault") if Path("broken").exists() else None
    if fault == "raise":
        raise ValueError("a bad rate")
    if fault == "exit":
        os._exit(0)
    if fault:
        os.kill(os.getpid(), fault)
    return {"loss": params["x"] ** 2}


def calls(rows):
    return [len(Path(row["logdir"], "calls").read_text()) for row in rows]


def read_table(path="plog/results.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def hparams_page(logdir):
    """The columns and, by run, the rows that TensorBoard's HParams plugin serves."""
    # TensorBoard's marker for doing without TensorFlow, which takes seconds to import.
    sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups

    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(logdir)).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(logdir))
    asked = RequestContext(), backend_context.Context(TBContext(data_provider=provider)), ""
    experiment = get_experiment.Handler(*asked, api_pb2.GetExperimentRequest()).run()
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=100)
    rows = {
        group.name: {key: getattr(value, value.WhichOneof("kind")) for key, value in group.hparams.items()}
        | {metric.name.tag: metric.value for metric in group.metric_values}
        for group in list_session_groups.Handler(*asked, request).run().session_groups
    }
    return [info.name for info in experiment.hparam_infos], rows

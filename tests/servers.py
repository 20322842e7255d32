"""A real MLflow server of a test's own, on loopback."""

import subprocess
import urllib.request
from contextlib import contextmanager

from processes import running, wait_for


@contextmanager
def serving(command, folder, port):
    def answers():
        try:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
        except OSError:
            return False
        return True

    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running([*command, "--port", port, "--workers", 1], environment, cwd=folder, **quiet) as server:
        wait_for(answers, server)
        yield server


def only_run(client, name, experiment="haltwise"):
    experiment_id = client.get_experiment_by_name(experiment).experiment_id
    (run,) = client.search_runs([experiment_id], f"attributes.run_name = '{name}'")
    return run


def history(client, run, key):
    return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, key))

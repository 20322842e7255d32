"""Real servers of a test's own, on loopback: ours, and MLflow's."""

import subprocess
import threading
import urllib.request
from contextlib import contextmanager

import httpx2

import haltwise
import toys
from haltwise_runtime.serving.run import listen, make_server
from haltwise_runtime.serving.settings import Settings
from processes import running, wait_for

STORED = toys.ROOT / "tests/released/format-1"


@contextmanager
def served(name, **options):
    settings, model = Settings(port=0, **options), haltwise.load(STORED / name)
    with listen(settings) as listener:
        server, url = make_server(model._loaded, settings), f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
                client.model = model
                yield client
        finally:
            server.should_exit = True
            thread.join()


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

import threading
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

import chartfuse as cf
from chartfuse.server.serving import bind_socket, create_server
from chartfuse.server.settings import ServiceSettings
from chartfuse.study.study_file import Study
from tests.server.charts import write_study
from tests.server.ward import save_ward_model


@pytest.fixture(scope="session")
def trained_study(tmp_path_factory, tiny_llm, tiny_vision, tiny_encoder):
    """A study with every built-in modality, and a function that returns a saved model of it."""
    directory = tmp_path_factory.mktemp("ward")
    study = write_study(directory)
    parsed_study = Study.read(study)
    models = {"llm": str(tiny_llm), "vision": str(tiny_vision), "encoder": str(tiny_encoder)}

    def get_saved_model(name):
        if not (directory / name).exists():
            settings = {"rank": 0, "agents": {"max_tokens": 4}} if name == "moma" else {}
            model = cf.method(name, **models, **settings, engine="transformers", precision="fp32")
            model.fit(parsed_study.read_cohort(), parsed_study.task).save(directory / name)
        return directory / name

    return study, get_saved_model


@pytest.fixture(scope="session")
def ward_model(tmp_path_factory):
    return save_ward_model(tmp_path_factory.mktemp("ward-model") / "model")


@contextmanager
def run_server(model, overrides=None, **settings):
    """Run the real server for `model` on loopback, by default on a free port. Yield a client."""
    service_settings = ServiceSettings(**{"port": 0} | settings)
    with ExitStack() as exit_stack:
        server_socket = exit_stack.enter_context(bind_socket(service_settings))
        server_socket.listen()
        server = create_server(model, service_settings, overrides)
        thread = threading.Thread(target=server.run, args=([server_socket],))
        thread.start()
        exit_stack.callback(thread.join)
        exit_stack.callback(setattr, server, "should_exit", True)
        address = f"http://127.0.0.1:{server_socket.getsockname()[1]}"
        yield exit_stack.enter_context(httpx2.Client(base_url=address, timeout=60, trust_env=False))


@pytest.fixture(scope="module")
def start_server():
    """A function that calls `run_server` for the rest of the module, and returns the client."""
    with ExitStack() as exit_stack:
        yield lambda model, **settings: exit_stack.enter_context(run_server(model, **settings))

"""Ray as operators run it: `ray start` and `serve deploy`, in namespaces with no way out."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import yaml
from huggingface_hub.constants import HF_HOME

from gaudi_serve.cluster.embedded import offline_environment
from tests.support.network import Namespace
from tests.support.server import ROOT, Service, run_process, wait_for

BIN = Path(sys.executable).parent
_DASHBOARD = "http://127.0.0.1:8265"
_REST_API = f"{_DASHBOARD}/api/serve/applications/"


class RayCluster:
    """Use it through `ray_cluster`, which keeps this thread in the head's namespace."""

    def __init__(self, stack, namespace, host, env):
        self.namespace, self.host, self.address = namespace, host, f"{host}:6379"
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.env = {
            "HF_HOME": HF_HOME,
            "HF_HUB_OFFLINE": "1",
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
            "RAY_worker_niceness": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(host != "127.0.0.1")),
            **offline_environment(self._folder),
            **env,
        }
        headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        self._dashboard = httpx.Client(headers=headers, timeout=60, trust_env=False)

    def start_node(self, namespace, host, *flags):
        command = [BIN / "ray", "start", "--block", f"--node-ip-address={host}", *flags]
        command += ["--object-store-memory=100000000", "--disable-usage-stats"]
        with namespace.entered():
            process, log = self._stack.enter_context(run_process(command, self.env))
        wait_for(lambda: "--block" in log() or process.poll() is not None)
        assert process.poll() is None, log()

    def serve(self, *arguments):
        """Run Serve's command, and return what it prints."""
        command = [BIN / "serve", *arguments, "--address", _DASHBOARD]
        with self.namespace.entered():
            done = subprocess.run(
                command, env=os.environ | self.env, capture_output=True, text=True
            )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def deploy(self, config):
        (path := self._folder / "config.yaml").write_text(yaml.safe_dump(config))
        self.serve("deploy", path)

    def scale(self, config, num_workers):
        """Send what `serve deploy` would, without the second that its process takes to start."""
        self._dashboard.put(_REST_API, json=set_num_workers(config, num_workers)).raise_for_status()

    def applications(self):
        """What `serve status` shows, without the cost of a process."""
        return self._dashboard.get(_REST_API).raise_for_status().json()["applications"]

    def run(self, config):
        """Deploy, and return a `Service` for each application once all are ready."""
        self.deploy(config)
        services = []
        for application in config["applications"]:
            url = f"http://127.0.0.1:8000{application['route_prefix'].rstrip('/')}"
            services.append(service := Service(url, application["args"]["model"]))
            wait_for(lambda name=application["name"]: self._is_running(name), period_s=0.5)
            wait_for(service.is_healthy)
        return services

    def failure(self, name):
        """Wait until the application has failed, and return what `serve status` prints."""
        wait_for(lambda: self.applications()[name]["status"] == "DEPLOY_FAILED", period_s=0.5)
        return json.dumps(yaml.safe_load(self.serve("status"))["applications"][name])

    def _is_running(self, name):
        with suppress(KeyError):
            status = self.applications()[name]["status"]
            assert status != "DEPLOY_FAILED", self.serve("status")
            return status == "RUNNING"


@contextmanager
def ray_cluster(*flags, env=None, namespace=None, host="127.0.0.1"):
    namespace = namespace or Namespace()
    with namespace.entered(), ExitStack() as stack:
        cluster = RayCluster(stack, namespace, host, env or {})
        cluster.start_node(namespace, host, "--head", *flags)
        yield cluster


def read_config(name, **args):
    """A config of deploy/, with `args` added to each application's."""
    config = yaml.safe_load((ROOT / "deploy" / name).read_text())
    if "spec" in config:
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    for application in config["applications"]:
        application["args"] |= args
    return config


def set_num_workers(config, count):
    config["applications"][0]["deployments"] = [{"name": "Worker", "num_replicas": count}]
    return config

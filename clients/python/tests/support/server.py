"""The real podherd binary, as a process."""

import json
import os
import subprocess
import tempfile

import podherd
from support.waiting import eventually


class Server:
    def __init__(self, directory, kubeconfig, config):
        self.address = "127.0.0.1:0"
        self._log = directory / "log"
        self._config = directory / "config.yaml"
        self._config.write_text(json.dumps({"watch": {"heartbeat_interval": "500ms", "missing_after": "1h"}} | config))
        self._kubeconfig = kubeconfig
        self.start()

    def start(self, *flags):
        """After `kill`, on the same port and with no memory of before."""
        command = [os.environ["PODHERD_BIN"], "serve", "--log-format=json", "--admin-listen=127.0.0.1:0"]
        command += ["--listen", self.address, "--config", self._config, "--kubeconfig", self._kubeconfig, *flags]
        home = tempfile.mkdtemp(dir=self._config.parent)
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | {"XDG_STATE_HOME": home})
        self.address = eventually("podherd to listen", self._listening)["grpc"]

    def ready(self, **security):
        def is_synced():
            try:
                with podherd.Client(self.address, **security) as client:
                    return client.get_server_info().clusters[0].synced
            except podherd.Unavailable:
                return False

        eventually("podherd to sync", is_synced)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return self._log.read_text()

    def _listening(self):
        assert self.process.poll() is None, self.log()
        lines = (json.loads(line) for line in self.log().split("\n")[:-1] if line.startswith("{"))
        return next((line for line in lines if line["message"] == "listening"), None)

"""Horovod's elastic driver, as `horovodrun` starts it, but with the hosts read from a file.

`horovodrun` imports TensorFlow, and starts an interpreter each second to discover the hosts.
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    from horovod.runner.common.util import secret, timeout
    from horovod.runner.elastic.discovery import HostDiscovery
    from horovod.runner.elastic.settings import ElasticSettings
    from horovod.runner.gloo_run import gloo_run_elastic

    folder = Path(sys.argv[1])

    class Hosts(HostDiscovery):
        def find_available_hosts_and_slots(self):
            # Horovod drops the whole host of a rank that fails, so the third has its own name.
            return {"localhost": 2} | ({"127.0.0.1": 1} if (folder / "grow").exists() else {})

    settings = ElasticSettings(
        discovery=Hosts(),
        num_proc=2,
        min_num_proc=2,
        max_num_proc=3,
        elastic_timeout=300,
        reset_limit=None,
        key=secret.make_secret_key(),
        start_timeout=timeout.Timeout(300, "Timed out waiting for {activity}."),
        nics={"lo"},
    )
    command = [sys.executable, "-m", "tests.support.workers.elastic", str(folder)]
    # A survivor may wait this long for the dead rank, and the newcomer must start within it.
    environment = os.environ | {"HOROVOD_GLOO_TIMEOUT_SECONDS": "75"}
    gloo_run_elastic(settings, environment, command, sys.executable)

"""`python -m tf_syncnorm install-horovod`, for an environment that lacks the package."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    script = Path(__file__).resolve().parents[1] / "tf_syncnorm/_commands/install_horovod.py"
    runpy.run_path(str(script), run_name="__main__")

"""examples/fine_tune.py, with a small untrained backbone."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import keras
from tests.support.others import hub_backbone
from tools import launch

pytestmark = [pytest.mark.once, pytest.mark.newest]


@pytest.mark.slow
def test_it_checks_stops_resumes_recalibrates_and_exports(mirrored, monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(launch.ROOT / "examples")
    import fine_tune

    monkeypatch.setattr(fine_tune, "SIZE", 16)
    hub_backbone().save_to_preset(str(tmp_path / "preset"))
    flags = f"--preset={tmp_path / 'preset'}", f"--out={tmp_path}", "--images=24", "--epochs=2"
    with pytest.raises(SystemExit, match="Stopped"):
        fine_tune.run(mirrored(2), fine_tune.parse([*flags, "--stop-after=1"]))
    assert "OK: nothing looks unintended" in capsys.readouterr().out
    model = fine_tune.run(mirrored(2), fine_tune.parse(flags))
    assert (model.history.epoch, int(model.optimizer.iterations)) == ([1], 2)

    images = np.concatenate([x for x, _ in fine_tune.load(24)[0]])
    backbone = model.get_layer("backbone")
    norm = next(x for x in backbone.layers if isinstance(x, sn.SyncBatchNormalization))
    seen = keras.Model(backbone.input, norm.input)((images - fine_tune.MEAN) / fine_tune.DEVIATION)
    np.testing.assert_allclose(norm.moving_variance, np.var(seen, (0, 1, 2)), rtol=1e-3)
    exported = tf.saved_model.load(str(tmp_path / "saved_model"))
    np.testing.assert_allclose(exported.serve(images), model(images), atol=1e-4)

"""What the app does for a GPU, seen without one."""

from tests import tensorflow_wheels


def test_cusolver_is_loaded_for_tensorflow(tmp_path):
    start = "from tensorflow_epl_resnet.distributed import devices; devices.import_tensorflow()"
    tensorflow_wheels.check_preload(tmp_path, start)

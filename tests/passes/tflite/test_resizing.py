import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
from ai_edge_litert import schema_py_generated as tfl

from graphfit.formats import dialect_of, read_model
from graphfit.passes.tflite.resizing import resize_whole_rows
from graphfit.pipeline import run_hooks
from tests.tflite_models import Net, assert_same_outputs, ops_of


@pytest.mark.parametrize(
    ("channels", "sides", "corners", "centres", "resizes"),
    [
        (3, (8, 10), False, True, 1),
        (3, (9, 12), False, True, 2),
        (3, (8, 10), True, False, 2),
        (3, (8, 10), False, False, 2),
        (16, (8, 10), False, True, 1),
    ],
)
def test_narrow_images_are_resized_by_rows(channels, sides, corners, centres, resizes):
    net, options = Net(), tfl.ResizeBilinearOptionsT(alignCorners=corners, halfPixelCenters=centres)
    x = net.input(-1, 4, 5, channels)
    file = net.file(net.op("RESIZE_BILINEAR", [x, np.int32(sides)], (-1, *sides, channels), options=options))
    model = run_hooks(read_model(file), [resize_whole_rows])
    after = dialect_of(model).serialize(model)
    assert ops_of(after).count("RESIZE_BILINEAR") == resizes
    assert ("RESHAPE" in ops_of(after)) == (channels < 16)
    assert_same_outputs(file, after, batch=2)

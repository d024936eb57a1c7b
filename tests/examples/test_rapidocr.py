import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont

from examples import rapidocr_on_plans as example
from tests.plan.plans import one_stage_plan

TEXT = "Plans stand in for sessions"


def test_rapidocr_reads_with_plans_of_the_models_that_it_was_seen_to_call(tmp_path):
    image = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(image).text((20, 100), TEXT, "black", ImageFont.load_default(28))
    page, plans = np.asarray(image), []
    for name, (path, [feed]) in example.recorded_calls([page]).items():
        assert feed["x"].shape[:2] == (1, 3)
        model = onnx.load(path)
        metadata = {each.key: each.value for each in model.metadata_props}
        plans.append(one_stage_plan(tmp_path / name, model, metadata=metadata))
    ocr = example.reader(*plans)
    assert ocr(page).txts == (TEXT,)
    assert ocr.text_rec.session.session.plan is plans[1]

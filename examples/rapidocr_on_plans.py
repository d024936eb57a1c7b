"""RapidOCR on graphfit plans: tune its detector and recognizer on your pages, then read with them.

pip install rapidocr
python examples/rapidocr_on_plans.py tune plans/ pages/*.png
python examples/rapidocr_on_plans.py read plans/ page.png
"""

import argparse
import logging
from pathlib import Path

import graphfit.engines  # Turns ONNX Runtime's telemetry off, so it comes before RapidOCR.

# isort: split
from omegaconf import flag_override
from rapidocr import RapidOCR


def own_reader():
    return RapidOCR(params={"Global.log_level": "warning"})


def reader(detector, recognizer):
    """All that changes in a program: RapidOCR gets sessions of plans in place of its own."""
    ocr = own_reader()
    with flag_override(ocr.cfg, "allow_objects", True):  # Its settings take only plain values otherwise.
        ocr.cfg.Det.session = graphfit.InferenceSession(detector)
        ocr.cfg.Rec.session = graphfit.InferenceSession(recognizer)
    return ocr


def recorded_calls(pages):
    """For each of the two models: its file, and the feeds that it gets while RapidOCR reads `pages`."""
    ocr = own_reader()
    if not any(ocr(page).txts for page in pages):  # It loads each model when it first needs it.
        raise SystemExit("RapidOCR finds no text on these pages.")

    def record(session):
        feeds, run = [], session.run
        session.run = lambda names, feed: feeds.append(feed) or run(names, feed)
        return session._model_path, feeds

    calls = {"det": record(ocr.text_det.session.session), "rec": record(ocr.text_rec.session.session)}
    for page in pages:
        ocr(page)
    return calls


def tune(pages, folder, **options):
    """The samples are what the pipeline really sends: its page sizes, batches and line widths."""
    for name, (model, feeds) in recorded_calls(pages).items():
        plan = graphfit.tune(model, samples=feeds, **options)
        plan.save(folder / f"{name}.plan")
        print(plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["tune", "read"])
    parser.add_argument("plans", type=Path, help="the folder for det.plan and rec.plan")
    parser.add_argument("pages", type=Path, nargs="+", help="images; tuning needs 16 or more")
    parser.add_argument("--max-error", type=float, default=0.02)
    parser.add_argument("--time-limit", type=float, default=240, help="seconds for each model")
    options = parser.parse_args()
    if options.command == "tune":
        logging.basicConfig(format="%(message)s")
        logging.getLogger("graphfit").setLevel(logging.INFO)
        tune(options.pages, options.plans, max_error=options.max_error, time_limit=options.time_limit)
        return
    ocr = reader(options.plans / "det.plan", options.plans / "rec.plan")
    for page in options.pages:
        print(*ocr(page).txts or (), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except graphfit.GraphfitError as error:
        raise SystemExit(f"Error: {error}") from None

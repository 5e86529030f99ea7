"""The training steps at the papers' model sizes, against the reference implementation's."""

from benchmarks.harness import REFERENCE_SCRIPT, BenchmarkInputs, TableRows, run_tavae
from tavae_dist.data.prepare.locate import SHIPPED_DIRECTORY
from tavae_dist.files import write_json

COCO_FILE = SHIPPED_DIRECTORY / "coco" / "train.txt"


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    cases = [
        ("tavae", inputs.ptb_file, "--steps 12"),
        ("tavae", inputs.ptb_file, "--steps 8 --vocab 28000"),
        ("ctermgan-mle", COCO_FILE, "--steps 10"),
        ("ctermgan-adversarial", COCO_FILE, "--steps 3"),
        ("ctermgan-mle", inputs.news_file, "--steps 5"),
        ("ctermgan-adversarial", inputs.news_file, "--steps 3"),
    ]
    reference_options = ("--yardstick", REFERENCE_SCRIPT, "--rounds", inputs.repetition_count)
    reports = []
    for workload, path, options in cases:
        report = run_tavae("bench", workload, path, *options.split(), *reference_options)
        reports.append({"file": path.name, "options": options, **report})
    write_json(inputs.output_directory / "steps.json", reports)  # read by `benchmarks.sizing`
    yield from reports

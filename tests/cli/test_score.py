"""`tavae score`, compared with NLTK and sacreBLEU."""

import numpy as np
import pytest
import sacrebleu
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from support import read_clinc_rows

LINES = [text for text, _ in read_clinc_rows(every=90)]
SAMPLES = ["Hi", "", "<unk> my card", *LINES[::6]]
REFERENCES = ["my <unk> my card", *LINES[1::2]]


def write_lines(path, lines, newline="\n", encoding="utf-8"):
    path.write_bytes("".join(line + newline for line in lines).encode(encoding))
    return path


@pytest.fixture
def score_file(tavae, tmp_path):
    """A function that runs `tavae score` on a file, against `REFERENCES`."""
    references_file = write_lines(tmp_path / "references.txt", REFERENCES)
    return lambda path, *options: tavae("score", path, "--references", references_file, *options)


def test_bleu_matches_nltk_and_bleu_f1_matches_equation_9(score_file, tmp_path):
    scores = score_file(write_lines(tmp_path / "samples.txt", SAMPLES), "--pretokenized")
    samples = [line.split() for line in SAMPLES]
    references = [line.split() for line in REFERENCES]
    smoothing = SmoothingFunction().method1
    for order in (2, 3, 4, 5):
        weights = [1 / order] * order
        bleu = np.mean(
            [sentence_bleu(references, sample, weights, smoothing) for sample in samples]
        )
        self_bleu = np.mean(
            [
                sentence_bleu(samples[:index] + samples[index + 1 :], sample, weights, smoothing)
                for index, sample in enumerate(samples)
            ]
        )
        bleu_f1 = 2 / (1 / bleu + 1 / (1 - self_bleu))
        actual = [scores[f"{name}_{order}"] for name in ("bleu", "self_bleu", "bleu_f1")]
        assert actual == pytest.approx([bleu, self_bleu, bleu_f1], abs=1e-9)
    assert f"{len(REFERENCES)} references; {len(SAMPLES)} samples" in scores["protocols"]["bleu_4"]


def test_scores_ignore_case_whitespace_newlines_and_encoding(score_file, tmp_path):
    expected = score_file(write_lines(tmp_path / "clean.txt", SAMPLES))
    lines = [*(f" {line.upper()}\t" for line in SAMPLES), "", ""]
    assert score_file(write_lines(tmp_path / "windows.txt", lines, "\r\n", "utf-16")) == expected


def test_train_and_sources_add_copy_and_overlap_metrics(score_file, tmp_path):
    sources = LINES[:20]
    samples = [*sources[:5], *(line.replace(" ", " so ", 1) for line in sources[5:])]
    sources_file = write_lines(tmp_path / "sources.txt", sources)
    samples_file = write_lines(tmp_path / "samples.txt", samples)
    scores = score_file(
        samples_file, "--train", sources_file, "--sources", sources_file, "--pretokenized"
    )
    assert scores["copied"] == 0.25
    expected_bleu = sacrebleu.corpus_bleu(samples, [sources], tokenize="none").score
    assert scores["source_bleu"] == pytest.approx(expected_bleu / 100)
    expected_chrf = sacrebleu.corpus_chrf(samples, [sources]).score
    assert scores["source_chrf"] == pytest.approx(expected_chrf / 100)
    assert f"version:{sacrebleu.__version__}" in scores["protocols"]["source_chrf"]


def test_trailing_blank_line_is_a_sample_only_if_it_has_a_source(score_file, tmp_path):
    sources_file = write_lines(tmp_path / "sources.txt", LINES[:3])
    samples_file = write_lines(tmp_path / "samples.txt", [*LINES[:2], "", ""])
    assert score_file(samples_file)["samples"] == 2
    assert score_file(samples_file, "--sources", sources_file)["samples"] == 3


@pytest.mark.parametrize(
    ("file_name", "lines", "message"),
    [
        ("x.txt", [" ", ""], "has no text"),
        ("x.txt", ["just one"], "needs two"),
        ("x.csv", LINES, "plain text"),
        ("x.txt", LINES[:3], "for 3 samples"),
    ],
)
def test_invalid_samples_file_is_rejected(file_name, lines, message, tavae, tmp_path):
    samples_file = write_lines(tmp_path / file_name, lines)
    references_file = write_lines(tmp_path / "references.txt", REFERENCES)
    options = ("--references", references_file, "--sources", references_file)
    assert message in tavae.run_expecting_error("score", samples_file, *options)

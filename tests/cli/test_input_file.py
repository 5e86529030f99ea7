"""`--file` of the inference commands accepts the formats of `data.path`."""

import json

import pytest

TEXTS = ["what is my balance", "book a flight, please"]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.txt", "\n\n".join(TEXTS), []),
        ("a.csv", f'text,label\n{TEXTS[0]},x\n"{TEXTS[1]}","x,y"\n', []),
        ("a.csv", f'id,tweet\n1,{TEXTS[0]}\n2,"{TEXTS[1]}"\n', []),
        ("a.tsv", "q\ta\n" + "".join(f"no idea at all\t{t}\n" for t in TEXTS), ["data.text=a"]),
        ("a.json", json.dumps([{"text": text} for text in TEXTS]), []),
        ("a.txt", "".join(f"__label__x {text}\n" for text in TEXTS), []),
    ],
)
def test_file_gives_same_output_as_arguments(name, content, settings, tavae, trained_run, tmp_path):
    (tmp_path / name).write_text(content)
    for command in (["infer"], ["reconstruct"], ["transfer", "--topic=0"]):
        arguments = [*command, trained_run["run_dir"]]
        assert tavae(*arguments, "--file", name, *settings) == tavae(*arguments, *TEXTS)


def test_missing_file_and_unknown_setting_are_named(tavae, trained_run):
    arguments = ("infer", trained_run["run_dir"], "--file=a.csv")
    assert "a.csv is not a file" in tavae.run_expecting_error(*arguments)
    assert "Did you mean data.text" in tavae.run_expecting_error(*arguments, "data.txt=1")

"""Validation of `model.family`, in a model's YAML file and on the command line."""

import pytest

from tavae_dist.models.registry import FAMILIES
from tavae_dist.runner.compose import compose_run

FAMILY_LIST = ", ".join(FAMILIES)


def write_model_yaml(working_directory, family_line):
    path = working_directory / "configs" / "model" / "variant.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(f"defaults: [tavae, _self_]\nname: variant\n{family_line}\n")
    return path


@pytest.mark.parametrize(
    ("family_line", "problem"),
    [
        ("family: nonsense", "has the unknown family 'nonsense'"),
        ("family: [tavae]", "has the unknown family ['tavae']"),
        ("family: null", "does not set `family`"),
        ("", "does not set `family`"),
    ],
)
def test_invalid_family_in_model_yaml_reports_file_and_families(
    family_line, problem, tavae, tmp_path
):
    path = write_model_yaml(tmp_path, family_line)
    stderr = tavae.run_expecting_error("prepare", "model=variant")
    assert f"{path} {problem}. Set `family` to one of: {FAMILY_LIST}." in stderr


def test_unknown_family_override_reports_value_and_families(tavae):
    stderr = tavae.run_expecting_error("prepare", "model.family=nonsense")
    assert f"model.family=nonsense is unknown. Choose from: {FAMILY_LIST}." in stderr


def test_registered_family_in_model_yaml_selects_its_config_class(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model_yaml(tmp_path, "family: tavae")
    model_config = compose_run({"model": "variant"}).model
    assert model_config.name == "variant"
    assert type(model_config) is FAMILIES["tavae"].config_class

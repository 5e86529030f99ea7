"""Config composition from overrides, its error messages, and run ids."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tavae_dist.config.compose import pop_cluster_config
from tavae_dist.config.directories import BUNDLED_ROOT
from tavae_dist.config.identity import compute_run_id
from tavae_dist.config.overrides import flatten_config, parse_overrides
from tavae_dist.errors import InputError
from tavae_dist.runner.compose import compose_run


def compose_config(*arguments):
    return compose_run(parse_overrides(arguments))


def test_paper_recipe_matches_appendix_a_3_2():
    config = flatten_config(compose_config("recipe=paper").model_dump())
    expected = {
        "model.embedding_size": 200, "model.hidden_size": 300, "model.topic_hidden_size": 200,
        "model.latent_size": 32, "model.topics": 50, "model.flow_depth": 10, "model.dropout": 0.2,
        "model.lambda_s": 1, "model.lambda_t": 3, "model.lambda_d": 0.3, "model.lambda_info": 500,
        "model.kl_cycles": 4, "model.temperature": 0.02, "model.eval_temperature": 1,
        "train.epochs": 80, "train.batch_size": 32, "train.learning_rate": 1e-4,
        "train.weight_decay": 1e-5, "train.clip_norm": 5, "data.max_length": 80,
    }  # fmt: skip
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize(
    "path", sorted((BUNDLED_ROOT / "configs").glob("[dr]*/**/*.yaml")), ids=str
)
def test_every_shipped_corpus_and_recipe_composes(path):
    group = path.relative_to(BUNDLED_ROOT / "configs").parts[0]
    model = path.parent.name if group == "recipe" else "tavae"
    config = compose_config(f"model={model}", f"{group}={path.stem}")
    assert path.stem in (config.recipe, config.data.name or "custom")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model.topcs=3", "Unknown setting model.topcs. Did you mean model.topics?"),
        ("modle.topics=3", "Unknown setting modle.topics. Did you mean model.topics?"),
        ("epochs=3", "Did you mean train.epochs?"),
        ("seed.x=3", "Unknown setting seed.x"),
        ("+extra=1", "Unknown setting extra"),
        ("model.topics=many", "model.topics=many"),
        ("model.topics=1", "model.topics=1"),
        ("model.flow_depth=2.5", "model.flow_depth=2.5"),
        ("model.lambda_d=-1", "model.lambda_d=-1"),
        ("model.temperature=1e-20", "model.temperature=1e-20"),
        ("train.learning_rate=nan", "train.learning_rate=nan"),
        ("train=3", "train=3"),
        ("recipe=fast", "Unknown recipe=fast. Choose from: demo, paper, pretrained, quick, tuned"),
        ("data=mine.csv", "use data.path="),
        ("model=gpt", "Unknown model=gpt"),
        ("quick", "Expected key=value"),
    ],
)
def test_invalid_override_reports_key(argument, message):
    with pytest.raises(InputError) as error:
        compose_config(argument)
    assert message in str(error.value)


def test_settings_and_default_recipe_depend_on_family():
    assert (compose_config().recipe, compose_config("model=relgan").recipe) == ("tuned", "tuned")
    with pytest.raises(InputError, match=r"Unknown setting model\.lambda_d"):
        compose_config("model=ctermgan", "model.lambda_d=1")
    with pytest.raises(InputError, match=r"model\.topics=best"):
        compose_config("model=ctermgan", "model.topics=best")


def test_unknown_cluster_key_suggests_closest_key():
    with pytest.raises(InputError, match=r"Did you mean cluster\.partition"):
        pop_cluster_config({"cluster.partiton": "gpu"})


@given(st.text("ab =,:${}[]*?#é1\\", min_size=1))
def test_path_with_special_characters_is_not_interpreted(name):
    assert compose_config(f"data.path=/corpora/{name}").data.path.name == name


def test_run_id_ignores_paths_and_devices():
    default_id = compute_run_id(compose_config(), "f")
    ignored_arguments = [
        "ranks=2", "strategy=ddp", "output=/x", "device=cpu", "train.log_every=3",
        "train.checkpoint_every=3", "eval.samples=1", "model.lambda_t=1",
    ]  # fmt: skip
    ids = {compute_run_id(compose_config(argument), "f") for argument in ignored_arguments}
    assert ids == {default_id}

    hashed_arguments = ["seed=1", "model.lambda_t=2", "train.max_steps=5", "recipe=quick"]
    ids = {compute_run_id(compose_config(argument), "f") for argument in hashed_arguments}
    other_corpus_id = compute_run_id(compose_config(), "g")
    assert len({default_id, other_corpus_id, *ids}) == len(hashed_arguments) + 2

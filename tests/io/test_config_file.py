import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import upslope as up
from tests.support import drive, probes
from upslope.cli.parser import parse_yaml
from upslope.io.config_file import read_config, write_config
from upslope.io.serialization import record
from upslope.training.run_config import RunConfig

PLAIN = (
    "agent: ppo\nenv: CartPole-v1\nsteps: 1000000\nlearning_rate: 0.0003\nscale_rewards: false\n"
)


def config_of(content, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return RunConfig.from_values(read_config(path))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("0.0003", "3e-4").replace("1000000", "1e6"),
        PLAIN.replace("1000000", "1_000_000").replace("false", '"false"'),
        PLAIN.replace("1000000", "01000000").replace("false", "no"),
        PLAIN.replace("0.0003", "'3E-4'  # tuned").replace("ppo", "PPO"),
        PLAIN.replace("learning_rate", "Learning-Rate"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n{PLAIN}\n\n",
    ],
)
def test_files_as_people_save_them_give_the_same_config(content, tmp_path):
    config = config_of(content, tmp_path)
    assert config == config_of(PLAIN, tmp_path)
    assert (config.options.steps, config.agent.learning_rate) == (10**6, 3e-4)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PLAIN + "gama: 0.9", "Unknown setting 'gama'. Did you mean 'gamma'"),
        (PLAIN + "seed: 1.5", "seed must be a whole number"),
        (PLAIN + "seed: 1:30", "seed must be a whole number"),
        (PLAIN + "gamma: 0,9", "gamma must be a finite number"),
        (PLAIN + "steps: 5", "line 6 sets steps a second time"),
        (PLAIN + "Steps: 5", "steps is set twice"),
        (PLAIN + "format_version: 3", "newer upslope"),
        (PLAIN + "hidden: [64", "not valid YAML.*line 6"),
        (PLAIN + "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        (PLAIN + "a: &a [1]\nb: *a", "aliases"),
        (PLAIN + "env_kwargs: " + "[" * 100_000, "nested more than 16"),
        (PLAIN + "#" * 2**18, "at most 256 KiB"),
        (PLAIN.encode() + b"# caf\xe9", "line 6 is not UTF-8"),
        ("- ppo", "name: value"),
        ("", "No env is given"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_refused_with_the_cause(content, words, tmp_path):
    with pytest.raises(up.UpslopeError, match=words):
        config_of(content, tmp_path)


AWKWARD_TEXT = st.sampled_from(["3e-4", "no", "null", "010", "1:30", "", "code", "tuple", "é: #"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | AWKWARD_TEXT,
    lambda items: (
        st.lists(items, max_size=3)
        | st.lists(items, max_size=3).map(tuple)
        | st.dictionaries(AWKWARD_TEXT, items, max_size=3)
    ),
    max_leaves=6,
)


@given(DATA)
def test_arguments_come_back_with_their_types(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    write_config(path, {"env_kwargs": record({"x": value})})
    assert repr(read_config(path)["env_kwargs"]["x"]) == repr(value)


@pytest.mark.parametrize("word", ["no", "off", "None", "YES", "1,000", "0,5", "007", "(1,2)"])
def test_an_argument_that_would_reach_the_environment_as_text_by_mistake_is_refused(word, tmp_path):
    with pytest.raises(up.UpslopeError, match=f"slippery: {re.escape(word)} is ambiguous"):
        config_of(f"{PLAIN}env_kwargs:\n  slippery: {word}", tmp_path)
    config = config_of(f"{PLAIN}env_kwargs:\n  slippery: '{word}'", tmp_path)
    write_config(tmp_path / "written.yaml", config.to_values("init"))
    assert read_config(tmp_path / "written.yaml")["env_kwargs"] == {"slippery": word}


@pytest.mark.parametrize("tag", ["code", "float", "tuple", "dict"])
def test_an_argument_may_have_any_name(tag, tmp_path):
    assert parse_yaml("env_kwargs", f"{{{tag}: ACME}}") == {tag: "ACME"}
    config = config_of(f"{PLAIN}env_kwargs: {{{tag}: ACME}}", tmp_path)
    write_config(tmp_path / "written.yaml", config.to_values("init"))
    assert (
        read_config(tmp_path / "written.yaml")["env_kwargs"] == config.env_kwargs == {tag: "ACME"}
    )


@pytest.mark.parametrize("text", ["[1,024, 512]", "[2,048]", "[1,500, 64]", "1,024 512"])
def test_a_comma_that_groups_digits_is_not_taken_to_part_two_layers(text, tmp_path):
    with pytest.raises(up.UpslopeError, match="would be read as two numbers"):
        config_of(f"{PLAIN}hidden: {text}", tmp_path)
    assert config_of(f"{PLAIN}hidden: [64,128]", tmp_path).agent.hidden == (64, 128)


def test_a_config_of_format_1_opens_with_its_text_and_its_unused_settings():
    values = read_config(drive.FIXTURES / "format-1-meters-sac" / "config.yaml")
    config = RunConfig.from_values({**values, "env": probes.Meters})
    assert (config.env_kwargs["site"], config.agent.unused()) == ("no", [])

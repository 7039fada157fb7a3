"""Settings files as people save them, damaged, and past the limits."""

import json
import random
import re
import time
import tracemalloc

import pytest
import yaml

from jaxrl import UsageError
from jaxrl._base import settings
from jaxrl.cli import config
from jaxrl.config import documents
from jaxrl.core import builders
from tests.support.command import SETTINGS, TRAINER, read, refusal

SAMPLES = {"settings": (SETTINGS, None), "trainer": (TRAINER, "Walker")}


def values(pattern, change):
    return lambda text: re.sub(rf"(?<=: )({pattern})$", lambda found: change(found[0]), text, flags=re.MULTILINE)


def as_json(text, **options):
    return json.dumps(yaml.safe_load(text), **{"indent": 2} | options)


VARIANTS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16 of powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "ansi": lambda text: f"# Réglages de Zoë\n{text}".encode("cp1252"),
    "3e-4": values(r"0\.0003", lambda _: "3e-4"),
    "3.0E-04": values(r"0\.0003", lambda _: "3.0E-04"),
    ".0003": values(r"0\.0003", lambda _: ".0003"),
    "5e5": values("500000", lambda _: "5e5"),
    "5.0e+5": values("500000", lambda _: "5.0e+5"),
    "500_000": values("500000", lambda _: "500_000"),
    "counts with a point": values(r"\d+", lambda value: f"{value}.0"),
    "leading zeros": values(r"\d+", lambda value: f"0{value}"),
    "double quotes": values(r"[\w.-]+", lambda value: f'"{value}"'),
    "single quotes and spaces": values(r"[\w.-]+", lambda value: f"' {value} '"),
    "upper case": values(r"[\w.-]+", str.upper),
    "title case": values(r"[a-z]+", str.title),
    "yes": values("true", lambda _: "yes"),
    "comments": lambda text: text.replace("\n", "  # gamma: 0.1\n# seed: 9\n"),
    "tabs": lambda text: text.replace("  ", "\t").replace(": ", ":\t"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "indented whole": lambda text: re.sub("(?m)^", "    ", text),
    "document markers": lambda text: f"%YAML 1.1\n---\n{text}...\n",
    "no last line end": str.rstrip,
    "json": as_json,
    "json on one line": lambda text: as_json(text, indent=None, separators=(",", ":")),
    "json with tabs and comments": lambda text: "// Mine.\n" + as_json(text, indent="\t").replace(",", ", /* a */"),
    "json with trailing commas": lambda text: re.sub(r"\n( *[]}])", r",\n\1", as_json(text)),
}


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_result_of_the_clean_file(tmp_path, sample, variant):
    text, behavior = SAMPLES[sample]
    saved, folder = VARIANTS[variant](text), tmp_path / "Mes réglages (copie 2)"
    folder.mkdir()
    assert saved != text
    assert read(folder / "a b.YML", saved, behavior) == read(tmp_path / "clean.yaml", text, behavior)


UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize(
    ("encoding", "mark"), [("cp1252", ""), *((name, mark) for name in UNICODE for mark in ("", "\ufeff"))]
)
def test_a_short_file_gives_its_values_in_any_encoding(tmp_path, encoding, mark):
    """Detectors that go by statistics take several of these for another encoding, and so change a value."""
    words = ["x", "é", "ÉÈ", "½", "°C", "×2", "±", "runs/€5/best", "“Zoë”"]
    words += [] if encoding == "cp1252" else ["привет", "学习率", "→ ≈ ≤", "🙂"]
    cases = [("# nothing", None), ("# coding: cp1252\nenv: é", {"env": "é"})]
    cases += [("seed: 1\x1a", {"seed": "1"})] * (encoding == "utf-8")  # DOS's end-of-file mark.
    for word in words:
        cases += [(text, {"env": word}) for text in (f"env: {word}", f'{{"env":"{word}"}}')]
        cases += [(text, {"seed": "1"}) for text in (f"# {word}\nseed: 1", f"seed: 1 # {word}")]
    for text, expected in cases:
        for end in ("", "\n"):  # An odd and an even length.
            (tmp_path / "a.yaml").write_bytes((mark + text + end).encode(encoding))
            assert documents.read(tmp_path / "a.yaml") == expected, text


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "cp1251"])
def test_a_comment_in_another_code_page_changes_no_value(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("# “привет”\nseed: 1\n".encode(encoding))
    assert documents.read(tmp_path / "a.yaml") == {"seed": "1"}


def test_each_kind_of_value_is_read(tmp_path):
    found = read(tmp_path / "a.yaml", SETTINGS)
    expected = {"steps": 500_000, "seed": 3, "num_envs": 8, "gamma": 0.9, "normalize_observations": True}
    assert {name: found[name] for name in expected} == expected and found["target_kl"] is None
    assert (found["env"]["type"], found["env"]["gravity"]) == ("pendulum", 9.5)
    assert (found["learning_rate"]["start"], found["learning_rate"]["end"]) == (3e-4, 0)
    assert (found["network"]["hidden"], found["network"]["activation"]) == ([32, 16], "relu")
    assert (found["addons"]["curiosity"]["type"], found["addons"]["curiosity"]["strength"]) == ("icm", 0.02)


def test_a_tag_keeps_an_option_of_a_host_env_as_text(tmp_path):
    found = read(
        tmp_path / "a.yaml", "env: {id: 'tests.support.envs:Clock-v0', rewards: [!!str 007, '007', !!str off]}"
    )
    assert found["env"]["options"]["rewards"] == ["007", 7, "off"]


def test_anchors_merges_and_dotted_names(tmp_path):
    text = "learning_rate: &falling {type: linear, start: 1e-3}\nclip_range: {<<: *falling, start: 0.3}\n"
    found = read(tmp_path / "a.yaml", text + "network.hidden: &widths [8]\nnetwork.critic_hidden: *widths")
    assert (found["learning_rate"]["start"], found["clip_range"]["start"]) == (1e-3, 0.3)
    assert found["network"]["hidden"] == found["network"]["critic_hidden"] == [8]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("gama: 0.9", "no setting 'gama'; did you mean 'gamma'"),
        ("Gamma: 0.9", "did you mean 'gamma'"),
        ("network: {hiden: [4]}", "did you mean 'hidden'"),
        ("addons: {a: {type: icm, strenght: 1}}", "did you mean 'strength'"),
        ("addons: {a: {strength: 1}}", "needs a type"),
        ("learning_rate: {type: linear, start: 1, stop: 0}", "no setting 'stop'"),
        ("env: {gravty: 1}", "did you mean 'gravity'"),
        ("gamma: 0.9\nseed: 1\ngamma: 0.8", "Line 3 repeats the key 'gamma' of line 1"),
        ('{"gamma": 0.9, "gamma": 0.9}', "repeats the key 'gamma'"),
        ("network: {hidden: [4]}\nnetwork.hidden: [8]", "network.hidden is given twice"),
        ("steps: 500.000", "write it like 500000"),
        ("steps: 500,000", "write it like 500000"),
        ("network: {hidden: [1.000]}", "write it like 1000"),
        ("env: {max_episode_steps: 1.000}", "write it like 1000"),
        ("learning_rate: {type: linear, start: 1e-3, horizon: 500.000}", "write it like 500000"),
        ("network:\n  hidden: 128,128", "in brackets"),
        ("gamma: 0,99", "as in 0.99"),
        ("num_envs: 2.5", "whole number"),
        ("num_envs: true", "whole number"),
        ("gamma: .nan", "finite number"),
        ("gamma:", "gamma=None"),
        ("normalize_rewards: 1", "true or false"),
        ("gamma = 0.9", "holds no settings"),
        ("", "holds no settings"),
        ("gamma: 0.9\n---\ngamma: 0.8", "2 documents"),
        ("gamma: *rate", "not defined"),
        ("gamma: &a [*a]", "not defined"),
        ("network:\n  hidden: [4]\n\tactivation: relu", "Line 3 is indented with a tab"),
        ("seed: 1\ngamma:0.9\nsteps: 8", "Line 2 needs a colon and a space after its name; write `gamma: 0.9`"),
        ("network:\n  activation:relu # x\n\n  hidden: [4]", "Line 2 needs a colon and a space"),
        ("seed: 1\ngamma = 0.9", "write `gamma: 0.9`"),
        ("gamma：0.9\nseed: 1", "write `gamma: 0.9`"),
        ("seed: 1\n  gamma: 0.9", "Line 2 is indented under a line that has a value"),
        ("network: {hidden: [4}", "Line 1 is not valid"),
        ("gamma: !!python/object/apply:os.mkdir [made]", "plain data"),
        ("gamma: 0.9".encode("utf-16")[:-1], "cut short"),
        (bytes(range(1, 256)), "not YAML or JSON"),
    ],
)
def test_what_is_ambiguous_or_misspelt_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert words in refusal("train", "CartPole-v1", "--config", "a.yaml", "--out", "run")
    assert [path.name for path in tmp_path.iterdir()] == ["a.yaml"]


@pytest.mark.parametrize("env_id", ["mine:Thing-v0", "gymnasium:mine:Thing-v0", "pettingzoo:mine"])
def test_a_file_imports_no_module(tmp_path, env_id):
    (tmp_path / "mine.py").write_text("raise SystemExit('The file has run code.')")
    (tmp_path / "a.yaml").write_text(f"env: {env_id}")
    assert "may not choose a module" in refusal("train", "--config", "a.yaml")


@pytest.mark.parametrize("algorithm", ["ppo", "ppo-mushroom", "ppo-mlagents", "maddpg", "gasil"])
def test_no_count_with_a_thousands_separator_is_taken_for_a_small_one(tmp_path, algorithm):
    cls = builders.class_of(algorithm)
    counts = [name for name in settings.declared(cls) if cls.__dataclass_fields__[name].type in (int, int | None)]
    assert len(counts) > 4
    for name in counts:
        with pytest.raises(UsageError, match=f"{name}=2.000 .* write it like 2000"):
            read(tmp_path / "a.yaml", f"algorithm: {algorithm}\n{name}: 2.000")


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{k + 1}: &a{k + 1} [{f'*a{k}, ' * 9}]\n" for k in range(20))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{k + 1}: &a{k + 1} {{<<: [*a{k}, *a{k}]}}\n" for k in range(28))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        pytest.param("#" * (2**20 + 1), "larger than 1,048,576 bytes", id="size"),
        pytest.param("gamma: " + "[" * 100_000, "deeper than 32", id="nesting"),
        pytest.param("a." * 400 + "a: 1", "deeper than 32", id="dots"),
        pytest.param(LAUGHS, "over 50,000 values", id="aliases"),
        pytest.param(f"algorithm: [&a {'x' * 10_000}{', *a' * 10_000}]", "1,048,576 characters", id="long aliases"),
        pytest.param(MERGES, "limit", id="merges"),
        pytest.param("steps: " + "9" * 100_000, "whole number", id="digits"),
        pytest.param(f"network: {{hidden: {[4] * 257}}}", "257 entries", id="layers"),
        ("network: {hidden: [1e9]}", "limit of 65,536"),
        ("network: {memory_size: 1e9}", "limit of 65,536"),
        ("num_envs: 1e12", "limit of 16,777,216"),
        ("seed: 1e30", "limit"),
        ("{num_envs: 16e6, rollout_length: 16e6}", "GiB"),
        ("network: {hidden: [65536, 65536, 65536, 65536, 65536, 65536, 65536, 65536, 65536]}", "GiB"),
        ("behaviors: {A: {network_settings: {num_layers: 1e9}}}", "limit of 256"),
        ("behaviors: {A: {hyperparameters: {buffer_size: 1e15}}}", "limit"),
    ],
)
def test_past_a_limit_the_refusal_takes_little_memory(tmp_path, content, words):
    (tmp_path / "a.yaml").write_text(content)
    tracemalloc.start()
    try:
        line, peak = refusal("train", "CartPole-v1", "--config", "a.yaml"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert words in line and len(line) < 1000 and peak < 50 * 2**20


def test_a_file_of_old_mac_line_ends_alone_is_refused_quickly(tmp_path):
    """A pattern that looks ahead for the line feed takes a minute here."""
    (tmp_path / "a.yaml").write_bytes(b"\r" * 2**18)
    start = time.process_time()
    assert "holds no settings" in refusal("train", "CartPole-v1", "--config", "a.yaml")
    assert time.process_time() - start < 15


def test_a_file_without_end_is_not_read_whole():
    assert "larger than" in refusal("train", "CartPole-v1", "--config", "/dev/zero")


ODD_VALUES = [
    "[]",
    "{}",
    "[[1]]",
    "[{a: 1}]",
    "{a: 1}",
    "{type: 1}",
    "{type: []}",
    "-1",
    "0",
    "x",
    "true",
    "~",
    "1e99",
    "''",
]


def damaged(text, generator):
    data, lines = bytearray(text.encode()), text.splitlines(keepends=True)
    at, line = generator.randrange(len(data)), generator.randrange(len(lines))
    match generator.randrange(6):
        case 0:
            return bytes(data[:at])
        case 1:
            data[at] = generator.randrange(256)
            return bytes(data)
        case 2:
            return bytes(
                data[:at]
                + generator.choice(["{", "]", ":", "- ", "&a ", "*", '"', "\\", "? ", "|"]).encode()
                + data[at:]
            )
        case 3:
            del lines[line]
        case 4:
            lines.insert(line, generator.choice(lines))
        case _:
            lines[line] = f"{lines[line].partition(':')[0]}: {generator.choice(ODD_VALUES)}\n"
    return "".join(lines)


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("form", [str, as_json], ids=["yaml", "json"])
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, sample, form):
    (text, behavior), generator, refused = SAMPLES[sample], random.Random(0), 0
    for _ in range(120):
        try:
            read(tmp_path / "a.yaml", damaged(form(text), generator), behavior)
        except UsageError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 40


@pytest.mark.parametrize("sample", SAMPLES)
def test_no_key_can_be_misspelt_or_repeated_unnoticed(tmp_path, sample):
    text, behavior = SAMPLES[sample]
    keys = [found for found in re.finditer(r"(?m)^ *([a-z_]+):.*\n", text) if found[0].strip() != "curiosity:"]
    assert len(keys) > 15
    for key in keys:
        with pytest.raises(UsageError):
            read(tmp_path / "a.yaml", text[: key.end(1)] + "x" + text[key.end(1) :], behavior)
        with pytest.raises(UsageError, match=f"repeats the key '{key[1]}'"):
            read(tmp_path / "a.yaml", text[: key.end()] + key[0] + text[key.end() :], behavior)


def test_json_that_is_cut_short_is_never_taken_for_whole(tmp_path):
    text = as_json(SETTINGS, indent=None)
    for length in range(len(text)):
        (tmp_path / "a.json").write_text(text[:length])
        with pytest.raises(UsageError):
            config.read(tmp_path / "a.json")

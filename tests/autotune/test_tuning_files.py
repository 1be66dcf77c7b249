"""Reading and writing tuning files. The times in them are made up."""

import concurrent.futures
import dataclasses
import json
import os
import re
import warnings
from pathlib import Path

import pytest

import jax_gpumem as gm
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._gemm import tunings
from tests.helpers import F32, needs_cuda_tools, run_python, spec
from tests.simulator.in_jax import only_without_a_gpu, pretend_to_have

pytestmark = [
    needs_cuda_tools,
    only_without_a_gpu,
    pytest.mark.filterwarnings("error::UserWarning"),
]

CARD = Card(HOPPER, name="Test Card 9")
# Every later release has to read this file as it is.
VERSION_1 = Path(__file__).with_name("version_1.json").read_text()
THIN, LARGE = (spec(16, 4096), spec(4096, 1024)), (spec(4096, 4096),) * 2
KEY, OTHER_KEY = (f"a,a-> float16[{k}] float16[{k}] -> float32 in float16" for k in (8, 16))
TUNING = tunings.Tuning(gm.GemmConfig(stages=3), 1.0, 2.0, "0.1.0")


@pytest.fixture
def path(folder, monkeypatch):
    pretend_to_have(monkeypatch, CARD)
    return folder / "Test_Card_9.json"


def thin(operands=THIN, **keywords):
    return gm.explain(lambda a, b: gm.matmul(a, b, **keywords), *operands)[0]


def large(**keywords):
    return gm.explain(
        lambda a, b: gm.matmul(a, b.T, preferred_element_type=F32, **keywords), *LARGE
    )[0]


def test_version_1_decides_the_implementation_and_the_config(path):
    assert (thin().implementation, large().implementation) == ("xla", "cuda")
    path.write_text(VERSION_1)
    winner = gm.GemmConfig(
        tile_m=16,
        tile_n=128,
        cluster_m=1,
        cluster_k=4,
        split_k=2,
        stages=5,
        band=128,
        eviction_hint=True,
    )
    assert (thin().implementation, thin().config) == ("cuda", winner)
    assert thin().reason == "autotune measured 1.0 us for the kernel and 2.0 us for XLA"
    assert large().implementation == "xla"
    assert large(implementation="cuda").config == gm.GemmConfig(tile_n=192, stages=3)
    assert large(implementation="pallas").config.tile_n == 256
    assert thin(config=TUNING.config).config == TUNING.config


def test_a_tuning_is_for_one_product_on_one_card(path, monkeypatch):
    path.write_text(VERSION_1)
    assert thin((spec(24, 4096), THIN[1])).implementation == "xla"
    assert thin(preferred_element_type=F32).implementation == "xla"
    with gm.options(arch="sm_90a"):
        assert thin().implementation == "xla"
        monkeypatch.setattr(Card, "present", lambda: CARD)
        assert thin().implementation == "cuda"
    pretend_to_have(monkeypatch, Card(HOPPER, name="Test Card 10"))
    assert thin().implementation == "xla"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_s_encoding_and_line_ends_do_no_harm(path, encoding):
    path.write_bytes(VERSION_1.replace("\n", "\r\n").encode(encoding))
    assert thin().implementation == "cuda"


def edited(old, new):
    assert old in VERSION_1
    return VERSION_1.replace(old, new, 1).encode()


UNUSABLE = {
    "empty": (b"", "is not JSON"),
    "cut short": (VERSION_1[:300].encode(), "is not JSON"),
    "binary": (b"\x80\x81\x82\x83\x84", "is not JSON"),
    "nested for ever": (b"[" * 10**6, "is not JSON"),
    "null": (b"null", "no JSON object"),
    "no version": (b"{}", '"version" is None'),
    "newer": (edited('"version": 1', '"version": 3'), "version 3, and this release reads up to 2"),
    "another card's": (edited("Card 9", "Card 8"), "for another card, 'Test Card 8'"),
    "no products": (edited('"products"', '"ducts"'), '"products" is not an object'),
    "an unknown field": (edited('"band"', '"bend"'), "unexpected keyword argument 'bend'"),
    "a wrong type": (edited('"stages": 5', '"stages": "5"'), "stages must be an integer"),
    "an impossible config": (edited('"stages": 5', '"stages": 50'), "stages = 50 needs"),
    "no time": (edited("1.0,", "NaN,"), '"microseconds" must be a positive number; got nan'),
    "a time too large for a float": (edited("1.0,", f"{10**400},"), "must be a positive number"),
    "an unknown implementation": (edited('"pallas"', '"triton"'), "got 'triton'"),
    "a list for a config": (edited('{"tile_n": 192, "stages": 3}', "[]"), "expected an object"),
    "a repeated field": (edited('"band"', '"stages"'), 'one object has "stages" 2 times'),
    "a repeated record": (edited('"pallas"', '"cuda"'), 'one object has "cuda" 2 times'),
    "a record with no result": (
        edited('"config": null, "microseconds": null, ', ""),
        '"config" is missing',
    ),
    "a field beside its config": (
        edited(', "stages": 3}', '}, "stages": 3'),
        '"stages" belongs inside "config"',
    ),
}


@pytest.mark.parametrize(("content", "cause"), UNUSABLE.values(), ids=UNUSABLE)
def test_a_damaged_or_newer_file_is_named_once_and_left_as_it_is(path, content, cause):
    path.write_bytes(content)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [thin().implementation, thin().implementation] == ["xla", "xla"]
        tunings.store(CARD, KEY, "cuda", TUNING)
    reading, writing = (str(warning.message) for warning in caught)
    assert all(str(path) in message and cause in message for message in (reading, writing))
    assert path.read_bytes() == content
    assert tunings.find(CARD, KEY, "cuda") == TUNING


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[4096,4096]", "[4096, 4096]"),
        ("-> float32", "-> f32"),
        ("-> float32", "-> float"),
        ("ab,cb->ac ", "ab,cb->ac\N{NO-BREAK SPACE}"),
    ],
)
def test_a_key_that_no_product_can_match_is_named_and_the_rest_apply(path, old, new):
    path.write_bytes(edited(old, new))
    with pytest.warns(UserWarning, match="no product can match: 'ab,cb->ac") as caught:
        assert [thin().implementation, thin().implementation] == ["cuda", "cuda"]
    assert len(caught) == 1


@pytest.mark.parametrize("cause", ["is a file", "does not exist"])
def test_a_variable_that_names_no_folder_is_reported_once(folder, monkeypatch, cause):
    pretend_to_have(monkeypatch, CARD)
    folder.rmdir()
    if cause == "is a file":
        folder.write_text(VERSION_1)
    message = re.escape(f"JAX_GPUMEM_TUNING_DIR is {folder}, which {cause}")
    with pytest.warns(UserWarning, match=message) as caught:
        assert [thin().implementation, thin().implementation] == ["xla", "xla"]
    assert len(caught) == 1


def test_what_could_not_be_written_is_kept_and_written_later(folder):
    folder.rmdir()
    folder.write_text("not a folder")
    with pytest.warns(UserWarning, match="cannot be written.*JAX_GPUMEM_TUNING_DIR"):
        tunings.store(CARD, KEY, "cuda", TUNING)
    assert tunings.find(CARD, KEY, "cuda") == TUNING
    folder.unlink()
    tunings.store(CARD, OTHER_KEY, "cuda", TUNING)
    assert set(json.loads(tunings.path_for(CARD).read_text())["products"]) == {KEY, OTHER_KEY}


def test_writing_keeps_other_entries_a_user_s_notes_the_mode_and_a_link(path, tmp_path):
    before = json.loads(VERSION_1) | {"note": "für das große Modell"}
    real = tmp_path / "shipped.json"
    real.write_text(json.dumps(before))
    real.chmod(0o640)
    path.symlink_to(real)
    tunings.store(CARD, KEY, "cuda", TUNING)
    after = json.loads(real.read_bytes())
    assert after["products"].pop(KEY)["cuda"]["config"]["stages"] == 3
    assert (after, path.is_symlink(), real.stat().st_mode & 0o777) == (before, True, 0o640)


@pytest.mark.parametrize("fields", [{"stream_k": 4}, {"tile_n": 208}, {"tile_m": 168}])
def test_only_a_config_that_needs_version_2_raises_a_file_to_it(path, fields):
    tunings.store(CARD, KEY, "cuda", TUNING)
    assert (json.loads(path.read_text())["version"], "stream_k" in path.read_text()) == (1, False)
    newer = dataclasses.replace(TUNING, config=gm.GemmConfig(**fields))
    tunings.store(CARD, OTHER_KEY, "cuda", newer)
    assert json.loads(path.read_text())["version"] == 2
    assert [tunings.find(CARD, key, "cuda") for key in (KEY, OTHER_KEY)] == [TUNING, newer]


def test_version_2_can_name_stream_k(path):
    path.write_text(Path(__file__).with_name("version_2.json").read_text())
    assert large().config == gm.GemmConfig(tile_n=208, stream_k=4, stages=3)


def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    path.write_text(VERSION_1)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.warns(UserWarning, match="No space left"):
        tunings.store(CARD, KEY, "cuda", TUNING)
    assert path.read_text() == VERSION_1


@pytest.mark.slow
def test_concurrent_writers_lose_nothing(path, tmp_path):
    code = """
        import concurrent.futures, os, pathlib, time
        from jax_gpumem._card import Card
        from jax_gpumem._gemm import tunings

        ready = pathlib.Path(os.environ["READY"])
        (ready / str(os.getpid())).touch()
        while len(list(ready.iterdir())) < 3:
            time.sleep(0.001)
        card, tuning = Card((9, 0), name="Test Card 9"), tunings.Tuning(None, None, 1.0, "")
        store = lambda i: tunings.store(card, f"{os.getpid()} {i}", "cuda", tuning)
        list(concurrent.futures.ThreadPoolExecutor(4).map(store, range(40)))
        """
    (ready := tmp_path / "ready").mkdir()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run_python(code, READY=ready), range(3)))
    assert len(json.loads(path.read_text())["products"]) == 3 * 40

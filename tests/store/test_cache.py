from dataclasses import dataclass

from automc.store import Cache


@dataclass(frozen=True)
class Table:
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Other(Table):
    pass


def fetch(cache, key, number, kind=Table):
    return cache.fetch(kind, key, lambda: kind((number,))).widths


def test_a_value_is_computed_once_for_each_kind_and_key(tmp_path):
    assert fetch(Cache(tmp_path), ["a", "b"], 1) == (1,)
    assert fetch(Cache(tmp_path), ["a", "b"], 2) == (1,)
    assert fetch(Cache(tmp_path), ["ab"], 3) == (3,)
    assert fetch(Cache(tmp_path), ["a", "b"], 4, Other) == (4,)


def test_a_damaged_entry_is_replaced(tmp_path):
    fetch(Cache(tmp_path), ["a"], 1)
    next(tmp_path.iterdir()).write_text('{"widths": ')
    assert fetch(Cache(tmp_path), ["a"], 2) == fetch(Cache(tmp_path), ["a"], 3) == (2,)


def test_an_unwritable_cache_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert fetch(Cache(tmp_path / "file" / "cache"), ["a"], 1) == (1,)


def test_the_environment_places_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("AUTOMC_CACHE", str(tmp_path / "own"))
    assert Cache().root == tmp_path / "own"
    monkeypatch.delenv("AUTOMC_CACHE")
    assert Cache().root == tmp_path / "automc"

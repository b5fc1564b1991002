import pytest

from ekiden import StartupError
from ekiden.core.settings import EngineSettings, parse_memory


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((text, 2 * 2**30) for text in ("2GiB", "2 gib", " 2Gi ", "2048MiB", "2147483648", 2**31)),
        *((text, 1_500_000_000) for text in ("1.5GB", "1.5G", "1.5Gb")),
        ("0.9", 0.9), (".25", 0.25), (0.05, 0.05), ("1", 1.0),
    ],
)  # fmt: skip
def test_memory_as_people_type_it(typed, meant):
    assert (parse_memory(typed), type(parse_memory(typed))) == (meant, type(meant))


@pytest.mark.parametrize("typed", ["", "0", "0.0", "-1GiB", "lots", "1,5GiB", "nan", "2GiB extra", "90%", "80", "1.5"])
def test_memory_that_means_nothing_is_refused(typed):
    with pytest.raises(StartupError, match="--memory is"):
        parse_memory(typed)


@pytest.mark.parametrize(
    ("field", "value"), [("dtype", "int8"), ("device", "tpu"), ("tp", 65), ("max_requests", 0), ("max_model_len", 1)]
)
def test_a_bad_setting_names_its_flag(field, value):
    with pytest.raises(StartupError, match=f"--{field.replace('_', '-')} is"):
        EngineSettings(**{field: value})

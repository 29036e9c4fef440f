import pytest

from binpool.alloc import format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("24GiB", 24 << 30),
        ("24 gb", 24 << 30),
        ("1.5G", 3 << 29),
        (" 512 MiB\n", 512 << 20),
        (".5k", 512),
        ("4096", 4096),
        ("1_000 bytes", 1000),
        ("2e9", 2_000_000_000),
        (2e9, 2_000_000_000),
        (0, 0),
        (2**63 - 1, 2**63 - 1),
    ],
)
def test_sizes_as_people_type_them(typed, expected):
    assert parse_size(typed) == expected


@pytest.mark.parametrize(
    "typed", ["", "lots", "-1G", "1,5G", "1.5", "24 GiBs", "9e99", -1, 0.9, 2**63, float("nan"), True, None]
)
def test_a_bad_size_is_named(typed):
    with pytest.raises(ValueError, match=r"limit=.* is not a size"):
        parse_size(typed, "limit")


def test_sizes_print_in_the_largest_unit():
    assert [format_size(n) for n in (0, 1023, 1024, 3 << 29)] == ["0 B", "1023 B", "1.00 KiB", "1.50 GiB"]

import pytest

from sparse_compile.harness import Suite, Variant, Where
from sparse_compile.harness.cases import Mode, Size, select
from sparse_compile.harness.discovery import _recipes
from sparse_compile.harness.errors import UsageError


def catalog(**attributes):
    suite = type("Toy", (Suite,), {"shapes": [(1, 2), (3, 4)], "variants": ["a", "b"], **attributes})
    return [recipe.entry for recipe in _recipes("toy.Toy", suite)]


def test_a_size_selects_from_the_grid():
    sizes = {"smoke": [(1, 2)], "quick": [Where(shape=(3, 4), dtype="bf16", variant=["b"], mode="eager")]}
    entries = catalog(sizes=sizes, parameters={"dtype": ["fp16", "bf16"]})
    assert [len(select(entries, size, [], [])) for size in Size] == [12, 1, 24]
    assert str(select(entries, Size.QUICK, [], [])[0].case) == "toy.Toy(3x4, bf16, b, eager)"
    assert len(select(entries, Size.FULL, ["1x2.* a,", "3x4, bf16"], [Mode.EAGER])) == 4


def test_an_empty_selection_points_to_the_size_that_has_it():
    entries = catalog(sizes={"smoke": [(1, 2)], "quick": [(1, 2)]})
    with pytest.raises(UsageError, match="no case of size smoke matches -b '3x4'; --size full has some"):
        select(entries, Size.SMOKE, ["3x4"], [])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"variants": []}, "has no variant"),
        ({"shapes": [(1, 2), (1, 2)]}, "lists the shape 1x2 twice"),
        ({"shapes": [object()]}, "has no lasting name"),
        ({"sizes": {"tiny": []}}, "sizes has 'tiny'"),
        ({"sizes": {"smoke": [Where(variant="c")]}}, "names the variant 'c', which the suite lacks"),
        ({"parameters": {"mode": [1]}}, "cannot have one called 'mode'"),
        ({"variants": [Variant("a", known_failure=".")]}, "only a peer may have a known failure"),
    ],
)
def test_a_mistake_in_a_suite_is_named(attributes, message):
    with pytest.raises(UsageError, match=message):
        catalog(**attributes)

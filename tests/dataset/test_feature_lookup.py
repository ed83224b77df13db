"""The cost of finding features by name."""

from mpigbdt.dataset.schema import Feature, Schema


def test_finding_every_feature_by_name_takes_a_linear_number_of_comparisons():
    class CountingName(str):
        comparison_count = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            CountingName.comparison_count += 1
            return super().__eq__(other)

    names = [CountingName(f"x{index}") for index in range(500)]
    schema = Schema(tuple(map(Feature, names)), tuple(names))
    assert [*map(schema.find_feature_index, names)] == [*range(len(names))]
    assert CountingName.comparison_count < 10 * len(names)

from hypothesis import given, settings
from hypothesis import strategies as st

from graphfit.report.details import Node
from graphfit.report.outline import MAX_CHILDREN, Group, leaves, outline


def chain(names, stages=None):
    stages = stages or [1] * len(names)
    return [Node(name, "Relu", "cpu", stages[i], 0, [i - 1] * (i > 0), "") for i, name in enumerate(names)]


def groups(group):
    return [group, *(g for child in group.children if isinstance(child, Group) for g in groups(child))]


def test_scopes_nest_and_one_that_holds_all_is_skipped():
    names = [f"/model/layer.{layer}/{op}" for layer in range(2) for op in "abc"] + ["/model/head/a;/other/b"]
    [stage] = outline(chain(names)).children
    assert stage == Group("Stage 1", [Group("layer.0", [0, 1, 2]), Group("layer.1", [3, 4, 5]), 6])


def test_flat_names_are_cut_where_few_values_cross():
    nodes = chain([f"n{index}" for index in range(28)])
    nodes[16].sources.append(5)
    [stage] = outline(nodes).children
    assert [group.name for group in stage.children] == ["n0 … n16", "n17 … n27"]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab/;", max_size=30), min_size=1, max_size=40), st.integers(1, 12), st.integers(1, 400)
)
def test_each_node_is_in_one_small_group(names, repeats, stage_length):
    names *= repeats
    root = outline(chain(names, [1 + index // stage_length for index in range(len(names))]))
    assert sorted(leaves(root)) == list(range(len(names)))
    assert all(0 < len(group.children) <= MAX_CHILDREN for group in groups(root))

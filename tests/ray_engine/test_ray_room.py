import pytest
from hypothesis import given
from hypothesis import strategies as st

import pilotage
from pilotage.config.pilots import parse_pilot
from pilotage_ray.room import ClusterNode, Room, choose, expand


def spec(**keywords):
    return parse_pilot({"site": "ray", **keywords}).spec


@st.composite
def clusters(draw):
    nodes = []
    for number in range(draw(st.integers(1, 5))):
        total = Room(draw(st.integers(0, 4)), draw(st.integers(0, 2)))
        free = Room(draw(st.integers(0, total.cores)), draw(st.integers(0, total.gpus)))
        nodes.append(ClusterNode(str(number), "host", total, free))
    return nodes


@given(clusters().filter(lambda nodes: any(node.free.cores for node in nodes)))
def test_the_pilots_of_a_whole_cluster_take_exactly_what_is_free(nodes):
    taken = {}
    for each in expand(spec(), nodes):
        left = [node.less([taken[node.id]] if node.id in taken else []) for node in nodes]
        [(node, room)] = choose(each, left)
        assert node.id not in taken
        taken[node.id] = room
    assert taken == {node.id: node.free for node in nodes if node.free.cores}


def test_a_pilot_without_gpus_leaves_the_gpu_node_alone():
    nodes = [
        ClusterNode(name, name, room, room)
        for name, room in zip("gc", (Room(8, 2), Room(4)), strict=True)
    ]
    [(node, room)] = choose(spec(nodes=1, cores=2), nodes)
    assert (node.id, room) == ("c", Room(2))
    assert [(s.cores, s.gpus) for s in expand(spec(gpus=1), nodes)] == [(8, 1)]
    with pytest.raises(pilotage.SubmitError, match="has 1"):
        choose(spec(nodes=2, gpus=1), nodes)

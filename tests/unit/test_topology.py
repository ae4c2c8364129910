import random

import pytest

from rreplay.core.sites.topology import Node, Topology


def topology(me, live, down="", one_way="", forgotten=()):
    """Links are written "a1-b1", an agent being its site's letter and a digit."""
    live, down = ([tuple(link.split("-")) for link in links.split()] for links in (live, down))
    nodes = {}
    for name in sorted({name for link in live + down for name in link}):
        peers = {b[0]: "send" if a[0] + b[0] in one_way else "both" for a, b in live + down if a == name}
        links = tuple(other for link in live if name in link for other in link if other != name)
        nodes[name] = Node(name[0], name[1], name, peers, links)
    return Topology(me, nodes, forgotten)


def test_the_parent_is_on_a_shortest_live_path():
    assert topology("c1", "a1-b1 b1-c1 a1-c1").parent("a1") == "a1"
    assert topology("c1", "a1-b1 b1-c1", down="a1-c1").parent("a1") == "b1"
    assert topology("c1", "b1-c1", down="a1-b1").parent("a1") is None
    assert topology("a1", "a1-b1").parent("a1") is None


def test_frames_do_not_go_against_a_one_way_link_but_calls_do():
    view = topology("a1", "a1-b1 b1-c1 c1-a1", one_way="ab")
    assert (view.parent("b1"), view.routes["b1"]) == ("c1", ("b1",))
    assert not topology("a1", "a1-b1", one_way="ab").leads_to("b", "a")


def test_sites_include_those_only_configured_and_leave_out_the_forgotten():
    view = topology("a1", "a1-b1 a1-d1", down="b1-c1", forgotten={"d"})
    assert (view.sites, view.live_sites) == (set("abc"), set("ab"))


@pytest.mark.parametrize("seed", range(20))
def test_parents_form_a_tree_that_enters_each_site_once(seed):
    rng = random.Random(seed)
    sites = "abcdefgh"
    pairs = [(rng.choice(sites[:index]), site) for index, site in enumerate(sites) if index]
    pairs += [rng.sample(sites, 2) for _ in range(6)]
    links = [f"{a}{rng.choice('123')}-{b}{rng.choice('123')}" for a, b in pairs for _ in range(3)]
    links += [f"{site}1-{site}2 {site}2-{site}3" for site in sites]
    parents = {s + n: topology(s + n, " ".join(links)).parent("a2") for s in sites for n in "123"}
    entered = sorted(name[0] for name, parent in parents.items() if parent and parent[0] != name[0])
    assert entered == list(sites[1:])
    for name in parents:
        for _ in parents:
            name = parents[name] or name
        assert name == "a2"


def test_a_part_crosses_a_non_target_only_without_a_configured_path_of_targets():
    assert topology("a1", "a1-b1 b1-c1 c1-d1").carriers("a", ("c",)) == set("abc")
    view = topology("a1", "a1-b1 b1-c1", down="a1-d1 d1-e1 e1-c1")
    assert view.carriers("a", ("c", "d", "e")) == set("acde")
    assert not view.may_cross("a", ("c", "d", "e"), ["b"], "c")


def test_a_target_is_held_up_only_while_every_permitted_path_is_down():
    assert topology("a1", "a1-b1 b1-c1", down="a1-c1").is_held_up(("a", "c"), "c")
    assert not topology("a1", "a1-b1 b1-c1").is_held_up(("a", "c"), "c")
    assert not topology("a1", "a1-b1 b1-c1 a1-d1 d1-e1 e1-c1").is_held_up(("c", "d", "e"), "c")
    assert not topology("a1", "a1-d1 d1-c1", down="a1-b1 b1-c1").is_held_up(("c",), "c")
    assert not topology("a1", "a1-b1", down="a1-c1").is_held_up(("c",), "c")


def test_a_part_crosses_no_other_site_while_a_target_s_links_are_unknown():
    def view(*heard):
        peers = {"a": "bd", "b": "ac", "c": "b", "d": "a"}
        nodes = {site: Node(site, "1", site, dict.fromkeys(peers[site], "both"), ()) for site in heard}
        return Topology("a", nodes)

    assert view(*"ab").carriers("a", ("c",)) == set("ac")
    assert view(*"abc").carriers("a", ("c",)) == set("abc")
    assert view(*"abc").carriers("a", ("c", "d")) == set("acd")
    assert not view(*"abc").may_cross("a", ("c", "d"), ["b"], "c")
    assert view(*"abcd").carriers("a", ("c", "d")) == set("abcd")


def test_one_needed_relay_may_stand_in_for_another():
    view = topology("a1", "a1-d1 d1-c1", down="a1-b1 b1-c1")
    assert view.carriers("a", ("c",)) == set("abc")
    assert view.may_cross("a", ("c",), ["d"], "c")
    assert not view.may_cross("a", ("c",), ["d", "e"], "c")
